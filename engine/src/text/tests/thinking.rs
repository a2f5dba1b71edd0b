//! Thinking whose markers are not `<think>`, and are special tokens.

use serde_json::json;

use super::folder;
use super::masks::Model;
use crate::text::{
    ChatOptions, ChatTemplate, Constraint, GrammarCompiler, Part, ReplyParser, ReplyReader, Stops, Thinking,
    ThinkingBudget, ThinkingFormat,
};

const GEMMA: &str = "{# <|channel> #}{{ messages[0].content }}<end>model\n{{ opening }}";
const MISTRAL: &str = "Think between [THINK] and [/THINK].<end>{{ messages[0].content }}<end>";
const GRANITE: &str = "Write <think></think> and <response></response>.<end>{{ messages[0].content }}<end>";
const WORDS: &str = "Start with Here is my thought process:<end>{{ messages[0].content }}<end>";

fn parser(source: &str, opening: &str) -> ReplyParser {
    let template = ChatTemplate::from_source(source, "test", folder(&[]).path()).unwrap();
    let variables = json!({ "opening": opening }).as_object().unwrap().clone();
    let (messages, tokenizer) = ([json!({"role": "user", "content": "Hi"})], Model::with_markers().tokenizer);
    let prompt = template.prompt(&messages, &ChatOptions { variables, ..ChatOptions::default() }, &tokenizer);
    prompt.unwrap().reply_parser(template.thinks(), None)
}

/// The reasoning and the content of a reply that comes a token at a time.
fn read(parser: ReplyParser, reply: &str) -> [String; 2] {
    let (tokenizer, mut parts) = (Model::with_markers().tokenizer, Vec::new());
    let mut reader = ReplyReader::new(tokenizer.decoder(&[], true), parser, &Stops::default());
    tokenizer
        .encode(reply, false)
        .unwrap()
        .into_iter()
        .for_each(|token| reader.push(token, true, &mut parts));
    reader.finish(true, &mut parts);
    let [mut reasoning, mut content] = [const { String::new() }; 2];
    for part in parts {
        match part {
            Part::Reasoning(text) => reasoning += &text,
            Part::Content(text) => content += &text,
            call => panic!("{call:?}"),
        }
    }
    [reasoning, content]
}

#[test]
fn no_marker_or_label_reaches_the_content_however_the_turn_was_opened() {
    let (open, closed) = ("<|channel>thought\n", "<|channel>thought\n<channel|>");
    for (source, opening, state, reply, expected) in [
        (GEMMA, "", Thinking::Possible, "<|channel>thought\nthought\n<channel|>So", ["thought", "So"]),
        (GEMMA, "", Thinking::Possible, "<|channel>thought\n<channel|>So", ["", "So"]),
        (GEMMA, "", Thinking::Possible, "<|channel>though<channel|>So", ["though", "So"]),
        (GEMMA, "", Thinking::Possible, "<channel|>So<channel|> it is", ["", "So it is"]),
        (GEMMA, "", Thinking::Possible, "thought is free", ["", "thought is free"]),
        (GEMMA, open, Thinking::Begun, "thought 1<channel|>So", ["thought 1", "So"]),
        (GEMMA, closed, Thinking::Off, "So", ["", "So"]),
        (GEMMA, closed, Thinking::Off, "<|channel>thought\nHm<channel|>So", ["Hm", "So"]),
        (MISTRAL, "", Thinking::Possible, "[THINK]Hm[/THINK]So", ["Hm", "So"]),
        (MISTRAL, "", Thinking::Possible, "[1] So", ["", "[1] So"]),
        (GRANITE, "", Thinking::Possible, "<think>Hm</think><response>So</response>\n", ["Hm", "So"]),
        (
            GRANITE,
            "",
            Thinking::Possible,
            "<think>Hm</think><response></response> x</re",
            ["Hm", "</response> x</re"],
        ),
        (GRANITE, "", Thinking::Possible, "<think>Hm</think><r>So</response>", ["Hm", "<r>So</response>"]),
        (
            WORDS,
            "",
            Thinking::Possible,
            "Here is my thought process:\nHm\nHere is my response:\nSo",
            ["Hm", "So"],
        ),
        (WORDS, "", Thinking::Possible, "Here is one", ["", "Here is one"]),
    ] {
        let parser = parser(source, opening);
        assert_eq!(parser.thinking(), state, "{opening:?}");
        assert_eq!(read(parser, reply), expected, "{reply:?}");
    }
}

#[test]
fn inline_thinking_keeps_its_markers_and_label() {
    let reply = "<|channel>thought\nHm\n<channel|>So";
    assert_eq!(read(parser(GEMMA, "").with_inline_thinking(), reply), ["", reply]);
}

#[test]
fn a_budget_and_a_grammar_end_the_thinking_with_the_models_own_marker() {
    let model = Model::with_markers();
    let tokenizer = &model.tokenizer;
    let mut wanted = tokenizer.encode("[THINK]abcd", false).unwrap().into_iter();
    let mut budget = ThinkingBudget::new(2, Thinking::Possible, ThinkingFormat::Mistral, tokenizer).unwrap();
    let mut tokens = Vec::new();
    while let Some(token) = budget.next_token(tokens.last().copied()).or_else(|| wanted.next()) {
        tokens.push(token);
    }
    assert_eq!(tokenizer.decode(&tokens, false), "[THINK]ab[/THINK]cd");

    let compiler = GrammarCompiler::new(tokenizer, 320, &[257]).with_thinking_format(ThinkingFormat::Gemma4);
    let grammar = compiler.compile(&Constraint::Regex("yes".into()), Thinking::Possible).unwrap();
    model.check(
        &grammar,
        &["yes", "<|channel>thought\nHm<channel|>yes"],
        &["<think>Hm</think>yes", "<|channel>yes"],
    );
}
