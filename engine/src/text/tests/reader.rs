use proptest::prelude::*;

use super::masks::Model;
use super::replies::{formats, scraps, seeded};
use super::tokens::{byte_level, open, sentencepiece};
use crate::text::{
    Part, ReplyParser, ReplyReader, Stops, Thinking, ThinkingBudget, ThinkingFormat, Tokenizer, ToolFormat,
};

/// The content, and the stop string that ended it.
fn read(
    tokenizer: &Tokenizer,
    parser: ReplyParser,
    stops: &[String],
    tokens: &[u32],
) -> (String, Option<String>) {
    let stops = Stops::new(stops.into(), tokenizer, false);
    let (mut reader, mut parts) =
        (ReplyReader::new(tokenizer.decoder(&[], true), parser, &stops), Vec::new());
    tokens.iter().for_each(|&token| reader.push(token, true, &mut parts));
    reader.finish(true, &mut parts);
    let content =
        parts.into_iter().filter_map(|part| if let Part::Content(text) = part { Some(text) } else { None });
    (content.collect(), reader.stop().map(str::to_owned))
}

#[test]
fn budget_closes_a_thinking_whose_marker_is_many_tokens() {
    let tokenizer = open(&byte_level());
    let mut wanted = tokenizer.encode("<think>abcdefgh", false).unwrap().into_iter();
    let (mut budget, mut tokens) =
        (ThinkingBudget::new(5, Thinking::Possible, ThinkingFormat::Tags, &tokenizer).unwrap(), Vec::new());
    while let Some(token) = budget.next_token(tokens.last().copied()).or_else(|| wanted.next()) {
        tokens.push(token);
    }
    assert_eq!(tokenizer.decode(&tokens, false), "<think>abcde</think>fgh");
}

#[test]
fn sentencepiece_stop_string_may_start_with_a_special_token() {
    let (tokenizer, parser) = (open(&sentencepiece()), ReplyParser::new(Thinking::Off, None));
    assert_eq!(
        read(&tokenizer, parser, &["<s>".into()], &[260, 259, 0, 260]),
        ("Hi".into(), Some("<s>".into()))
    );
}

#[test]
fn stop_at_the_end_of_the_thinking_makes_no_call_of_a_thought() {
    let tokenizer = open(&byte_level());
    let thought = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    let parser = ReplyParser::new(Thinking::Begun, Some(ToolFormat::Hermes));
    let stops = Stops::new(vec!["</think>".into()], &tokenizer, false);
    let (mut reader, mut parts) =
        (ReplyReader::new(tokenizer.decoder(&[], true), parser, &stops), Vec::new());
    for token in tokenizer.encode(&format!("{thought}</think>"), false).unwrap() {
        reader.push(token, true, &mut parts);
    }
    assert_eq!((parts, reader.stop()), (vec![Part::Reasoning(thought.into())], Some("</think>")));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn stop_with_a_skipped_token_agrees_with_a_plain_search(
        stop in "[aé]{0,2}<end>([aé]|<end>){0,2}",
        text in "([aéb]|<end>){0,12}",
    ) {
        let tokenizer = open(&byte_level());
        let (tokens, parser) = (tokenizer.encode(&text, false).unwrap(), ReplyParser::new(Thinking::Off, None));
        let before = text.split(&stop).next().unwrap_or_default();
        let expected = (before.replace("<end>", ""), text.contains(&stop).then(|| stop.clone()));
        prop_assert_eq!(read(&tokenizer, parser, &[stop], &tokens), expected);
    }

    #[test]
    fn stop_only_ever_shortens_the_content(format in formats(), stop in "[f <{]{1,2}", text in scraps()) {
        let tokenizer = Model::with_markers().tokenizer;
        let (tokens, parser) = (tokenizer.encode(&text, false).unwrap(), ReplyParser::new(Thinking::Possible, Some(format)));
        let (whole, _) = read(&tokenizer, parser.clone(), &[], &tokens);
        let (content, found) = read(&tokenizer, parser, &[stop], &tokens);
        prop_assert!(found.map_or(content == whole, |stop| whole.starts_with(&(content.clone() + &stop))), "{content:?} of {whole:?}");
    }
}
