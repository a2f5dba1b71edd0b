//! The formats of thinking and of tool calls. Each is a description that detection, the parser and grammars
//! all read, so a new format is one more of them.

mod calls;
pub(in crate::text) mod harmony;
mod syntax;
mod thinking;

pub use calls::ToolFormat;
pub(in crate::text) use syntax::{Body, CallSyntax, Notation, Several, Tags};
pub use thinking::ThinkingFormat;
pub(in crate::text) use thinking::ThinkingSyntax;

/// Whether a marker has the form of a special token. The others are ordinary text, even if a vocabulary has them whole.
fn may_be_token(marker: &str) -> bool {
    marker.starts_with(['<', '[']) && marker.find(['>', ']']) == Some(marker.len() - 1)
}

/// Every token with which some model marks a part of its reply, once each.
pub(in crate::text) fn all_markers() -> Vec<&'static str> {
    let of_calls = ToolFormat::ALL.into_iter().flat_map(|format| format.syntax().markers());
    let of_thinking = ThinkingFormat::ALL.into_iter().flat_map(ThinkingFormat::markers);
    let mut markers: Vec<_> = of_calls.chain(of_thinking.filter(|marker| may_be_token(marker))).collect();
    markers.sort_unstable();
    markers.dedup();
    markers
}
