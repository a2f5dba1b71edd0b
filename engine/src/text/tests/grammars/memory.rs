use serde_json::json;

use crate::text::Constraint::{self, JsonObject, JsonSchema, Regex};
use crate::text::tests::masks::{Model, allowed};
use crate::text::{Error, Thinking};

fn with_budget(bytes: usize) -> Model {
    let mut model = Model::plain();
    model.compiler = model.compiler.with_budget(bytes);
    model
}

fn names(count: u64, seed: u64) -> Constraint {
    let names =
        (0..count).map(|n| format!("{:x}", (n + seed * count).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24));
    JsonSchema(json!({"enum": names.collect::<Vec<_>>()}))
}

#[test]
fn replies_share_a_large_lexer_and_give_its_memory_back() {
    let model = Model::plain();
    let grammar = model.grammar(&names(10_000, 0));
    let idle = model.compiler.bytes_in_use();
    let mut matchers: Vec<_> = (0..128).map(|_| grammar.matcher()).collect();
    matchers.iter_mut().for_each(|matcher| drop(allowed(matcher, None)));
    let running = model.compiler.bytes_in_use() - idle;
    assert!((1..32 << 20).contains(&running), "{running}");
    drop(matchers);
    assert_eq!(model.compiler.bytes_in_use(), idle);
}

#[test]
fn large_grammars_that_fill_the_budget_leave_room_for_small_ones() {
    let model = with_budget(128 << 20);
    let mut held = Vec::new();
    let refusal = (0..100).find_map(|seed| {
        model.compiler.compile(&names(10_000, seed), Thinking::Off).map(|grammar| held.push(grammar)).err()
    });
    assert!(matches!(refusal, Some(Error::GrammarMemory(reason)) if reason.contains("128 MiB")));
    assert!(model.compiler.bytes_in_use() <= 128 << 20);
    model.check(&model.grammar(&JsonObject), &["{}"], &["[]"]);
    held.clear();
    model.grammar(&names(10_000, 100));
}

#[test]
fn reply_whose_lexer_outgrows_the_budget_ends_alone() {
    let model = with_budget(8 << 20);
    let grammar = model.grammar(&Regex("(?s).*e.{3000}".into()));
    let (mut growing, mut other) = (grammar.matcher(), grammar.matcher());
    let tokens = model.tokenizer.encode("the tree ", false).unwrap();
    allowed(&mut other, None);
    let mut previous = [None].into_iter().chain(tokens.iter().copied().cycle().take(3000).map(Some));
    let error = previous.find_map(|token| growing.next_mask(token, &mut [0; 32]).err()).unwrap();
    assert!(error.to_string().contains("8 MiB"), "{error}");
    assert!(allowed(&mut other, Some(tokens[0])).contains(&tokens[1]));
}
