//! What a reply is split into.

/// The next piece of a reply. Each only adds to those before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// More of the model's thinking.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// The start of a tool call.
    Call {
        /// Counts a reply's calls from 0.
        index: usize,
        /// The tool.
        name: String,
    },
    /// More of a call's arguments, which are the text of a JSON object.
    Arguments {
        /// The call.
        index: usize,
        /// The next characters: as the model wrote them, where it wrote valid JSON.
        text: String,
    },
}

/// Appends to a list of parts, and joins neighbours of one kind.
pub(super) struct Parts<'a>(pub(super) &'a mut Vec<Part>);

impl Parts<'_> {
    pub(super) fn reasoning(&mut self, more: &str) {
        match self.0.last_mut() {
            Some(Part::Reasoning(text)) => text.push_str(more),
            _ => self.0.extend((!more.is_empty()).then(|| Part::Reasoning(more.into()))),
        }
    }

    pub(super) fn content(&mut self, more: &str) {
        match self.0.last_mut() {
            Some(Part::Content(text)) => text.push_str(more),
            _ => self.0.extend((!more.is_empty()).then(|| Part::Content(more.into()))),
        }
    }

    pub(super) fn arguments(&mut self, index: usize, more: &str) {
        match self.0.last_mut() {
            Some(Part::Arguments { text, .. }) => text.push_str(more),
            _ => self.0.extend((!more.is_empty()).then(|| Part::Arguments { index, text: more.into() })),
        }
    }
}
