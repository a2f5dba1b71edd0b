//! From a reply's tokens to its parts: decoding, stop strings and parsing, each at its stage.

use std::collections::VecDeque;
use std::ops::Range;

use everyarch_backend_api::TokenId;

use super::{Part, ReplyParser, all_markers};
use crate::text::{Decoder, StopScanner, StopStrings, Tokenizer};

/// A request's stop strings. Clones are cheap.
#[derive(Clone, Default)]
pub struct Stops {
    /// Those that hold a special token or a marker. No answer has these, so they are looked for in all that the model
    /// writes.
    anywhere: Option<StopStrings>,
    in_answer: Option<StopStrings>,
    include_stop: bool,
}

impl Stops {
    /// With `include_stop`, the string that ends a reply stays in its text.
    pub fn new(strings: Vec<String>, tokenizer: &Tokenizer, include_stop: bool) -> Self {
        let (anywhere, in_answer): (Vec<_>, _) = strings.into_iter().partition(|string| {
            let mut tokens = tokenizer.encode(string, false).into_iter().flatten();
            let is_named =
                |token| str::from_utf8(tokenizer.token_bytes(token)).is_ok_and(|name| string.contains(name));
            tokens.any(|token| tokenizer.vocabulary().is_special(token) && is_named(token))
                || all_markers().iter().any(|marker| string.contains(marker))
        });
        let compile = |strings: Vec<_>| (!strings.is_empty()).then(|| StopStrings::new(strings));
        Self { anywhere: compile(anywhere), in_answer: compile(in_answer), include_stop }
    }
}

/// Reads the tokens of one reply.
#[derive(Clone)]
pub struct ReplyReader {
    decoder: Decoder,
    parser: ReplyParser,
    anywhere: Option<RawScanner>,
    characters: usize,
}

impl ReplyReader {
    /// The decoder is told to show the parser's markers.
    pub fn new(decoder: Decoder, mut parser: ReplyParser, stops: &Stops) -> Self {
        let scanner = |strings: &StopStrings| strings.scanner(stops.include_stop);
        parser.stops = stops.in_answer.as_ref().map(scanner);
        let anywhere = stops.anywhere.as_ref().map(|strings| RawScanner {
            scanner: scanner(strings),
            include_stop: stops.include_stop,
            held: 0..0,
            skipped: VecDeque::new(),
        });
        Self { decoder, parser, anywhere, characters: 0 }
    }

    /// Takes the next token, and appends to `parts` what is now certain. Unless it `may_stop`, as before a reply's
    /// least length, a stop string is ordinary text. Once [`Self::stop`] has one, the reply is over and complete.
    pub fn push(&mut self, token: TokenId, may_stop: bool, parts: &mut Vec<Part>) {
        let mut text = String::new();
        // A marker that is a special token is skipped like any other where it marks nothing.
        self.decoder.show(self.parser.markers.iter().copied().filter(|marker| !self.parser.ignores(marker)));
        self.decoder.push(token, &mut text);
        self.parser.stops_are_armed = may_stop;
        self.read(text, Some(token), parts);
    }

    /// Ends the reply, and appends what was held back. It `is_whole` unless a limit cut it short.
    pub fn finish(&mut self, is_whole: bool, parts: &mut Vec<Part>) {
        let mut text = String::new();
        self.decoder.finish(&mut text);
        self.read(text, None, parts);
        if self.stop().is_none() {
            self.anywhere.iter_mut().for_each(|raw| self.parser.push(&raw.finish(), parts));
            self.parser.end(is_whole, parts);
        }
    }

    /// The stop string that ended the reply.
    pub fn stop(&self) -> Option<&str> {
        self.parser.stop.as_deref()
    }

    /// Where the reply stands.
    pub fn parser(&self) -> &ReplyParser {
        &self.parser
    }

    /// How many characters have been decoded, with those that are held back.
    pub fn characters(&self) -> usize {
        self.characters
    }

    fn read(&mut self, text: String, token: Option<TokenId>, parts: &mut Vec<Part>) {
        if self.stop().is_some() {
            return;
        }
        self.characters += text.chars().count();
        let Some(raw) = &mut self.anywhere else { return self.parser.push(&text, parts) };
        let skipped = token.map(|token| self.decoder.skipped(token)).unwrap_or_default();
        let (text, stop) = raw.push(text, &skipped, self.parser.stops_are_armed);
        self.parser.push(&text, parts);
        if let Some(stop) = stop.filter(|_| self.stop().is_none()) {
            // The parser does not see that the model closed its thinking, whose calls were thus only thoughts.
            self.parser.end(!stop.contains(self.parser.marking.syntax().close), parts);
            self.parser.stop.get_or_insert(stop);
        }
    }
}

/// Finds stop strings in the text with its skipped tokens put back, and passes it on without them.
#[derive(Clone)]
struct RawScanner {
    scanner: StopScanner,
    include_stop: bool,
    /// The bytes that the scanner has taken and not passed on, counted from the reply's start.
    held: Range<usize>,
    skipped: VecDeque<Range<usize>>,
}

impl RawScanner {
    fn push(&mut self, mut text: String, skipped: &str, armed: bool) -> (String, Option<String>) {
        text.push_str(skipped);
        self.held.end += text.len();
        let mut passed = String::new();
        let stop = self.scanner.push(&text, armed, &mut passed).map(str::to_owned);
        if !(skipped.is_empty() || (stop.is_some() && self.include_stop)) {
            self.skipped.push_back(self.held.end - skipped.len()..self.held.end);
        }
        (self.visible(&passed), stop)
    }

    fn finish(&mut self) -> String {
        let mut passed = String::new();
        self.scanner.finish(&mut passed);
        self.visible(&passed)
    }

    fn visible(&mut self, passed: &str) -> String {
        let start = self.held.start;
        self.held.start += passed.len();
        let shown = passed.char_indices().filter(|&(offset, _)| {
            while self.skipped.pop_front_if(|token| token.end <= start + offset).is_some() {}
            !self.skipped.front().is_some_and(|token| token.contains(&(start + offset)))
        });
        shown.map(|(_, character)| character).collect()
    }
}
