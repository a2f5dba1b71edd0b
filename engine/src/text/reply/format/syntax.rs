//! The terms in which a format of tool calls is described.

use super::{harmony, may_be_token};

pub(in crate::text) struct CallSyntax {
    /// A chat template teaches this format if it has all of `signs`, and none of `counter_signs`.
    pub(super) signs: &'static [&'static str],
    pub(super) counter_signs: &'static [&'static str],
    /// Any of them opens a call, and the first is the template's.
    pub(in crate::text) opens: &'static [&'static str],
    pub(in crate::text) close: Option<&'static str>,
    /// A reply may start with a call's body, and no marker.
    pub(in crate::text) may_omit_open: bool,
    /// What the template puts between each marker and the body.
    pub(in crate::text) padding: &'static str,
    /// All of them are read, and the first is what a forced call has.
    pub(in crate::text) bodies: &'static [Body],
    pub(in crate::text) several: Several,
    pub(super) id_length: Option<usize>,
    /// The tokens with which the model hands its turn over.
    pub(super) end_tokens: &'static [&'static str],
}

/// How a call gives its name and its arguments.
#[derive(Clone, Copy)]
pub(in crate::text) enum Body {
    /// A JSON object with a `name`, and the arguments under this key.
    Object(&'static str),
    /// The name, then perhaps the marker `id` and an id, then the marker `arguments` and a JSON object.
    Header { id: &'static str, arguments: &'static str },
    /// The name between these two texts, and then the arguments.
    Named([&'static str; 2], Notation),
    /// The name is the recipient in a header of Harmony's, and the message is a JSON object.
    Addressed,
}

/// How arguments are written, where that is not JSON.
#[derive(Clone, Copy)]
pub(in crate::text) enum Notation {
    /// Like JSON, but keys are bare and in alphabetical order, and strings stand unescaped between two of this marker.
    Quoted(&'static str),
    Tagged(&'static Tags),
}

/// Each argument has tags around its key and its value. A string is written as it is, and any other value as JSON.
pub(in crate::text) struct Tags {
    pub(in crate::text) key: [&'static str; 2],
    pub(in crate::text) value: [&'static str; 2],
    /// A line end on each side of a value, or nothing.
    pub(in crate::text) padding: &'static str,
    /// What follows the last argument, before the call's closing marker.
    pub(in crate::text) end: &'static str,
    /// Where a value ends, as a [`Lookahead`](crate::text::reply::marker::Lookahead) reads them.
    pub(in crate::text::reply) value_ends: &'static [&'static str],
}

/// How a reply holds more than one call.
#[derive(Clone, Copy)]
pub(in crate::text) enum Several {
    /// The template has no turn of several.
    Never,
    /// Each has its own markers, and this text comes between them.
    Repeated(&'static str),
    /// The markers hold a JSON list, even of one.
    Listed,
}

impl CallSyntax {
    pub(in crate::text::reply) fn is_taught_by(&self, template: &str) -> bool {
        let has = |text: &&str| template.contains(text);
        self.signs.iter().all(has) && !self.counter_signs.iter().any(has)
    }

    /// The markers `id` and `arguments`, if a call may have a [`Body::Header`].
    pub(in crate::text::reply) fn header(&self) -> Option<[&'static str; 2]> {
        self.bodies.iter().find_map(|body| match *body {
            Body::Header { id, arguments } => Some([id, arguments]),
            _ => None,
        })
    }

    /// A tag before the name, which starts a call even where the model has left out the opening marker.
    pub(in crate::text) fn name_tag(&self) -> Option<&'static str> {
        match self.bodies[0] {
            Body::Named([tag, _], _) if tag.starts_with('<') => Some(tag),
            _ => None,
        }
    }

    /// What stands between an opening marker and the first of [`Several::Listed`] calls.
    pub(in crate::text) fn list_opening(&self) -> &'static str {
        if self.opens.iter().all(|open| open.ends_with('[')) { "" } else { "[" }
    }

    pub(in crate::text::reply) fn markers(&self) -> impl Iterator<Item = &'static str> {
        let of_bodies = self.bodies.iter().flat_map(|body| match *body {
            Body::Object(_) => Vec::new(),
            Body::Header { id, arguments } => vec![id, arguments],
            Body::Named(_, Notation::Quoted(quote)) => vec![quote],
            Body::Named(name, Notation::Tagged(tags)) => {
                [&name[..], &tags.key, &tags.value, &[tags.end]].concat()
            }
            Body::Addressed => harmony::MARKERS.into(),
        });
        self.opens.iter().copied().chain(self.close).chain(of_bodies).filter(|marker| may_be_token(marker))
    }
}
