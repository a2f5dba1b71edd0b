//! How far an engine's logprobs are from the reference's.

use std::collections::HashSet;

use everyarch_engine::{Engine, Form, Logprobs, Request, Update};

use crate::agreement::{Errors, Spread};
use crate::reference::{Mistake, Reference};

/// A request that reports all that can be compared, and draws a fixed number of tokens.
pub(crate) fn request(prompt: Vec<u32>, max_tokens: usize, scores: bool) -> Request {
    let mut request = Request::new(prompt);
    request.max_tokens = Some(max_tokens);
    request.ignore_eos = true;
    request.seed = Some(request.prompt.len() as u64);
    request.logprobs = Some(5);
    request.prompt_logprobs = scores.then_some(5);
    request
}

/// Over each position's token and its alternatives. The reference is given the tokens that the engine drew,
/// so that the two cannot part ways.
fn errors(reference: &Reference, requests: &[Request], answers: &[Vec<Update>]) -> Errors {
    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for (request, updates) in requests.iter().zip(answers) {
        assert_eq!(Some(updates.len()), request.max_tokens);
        let drawn: Vec<_> = updates.iter().map(|update| update.token.unwrap()).collect();
        // A token that repeats would hide a step that reads the token before its own.
        assert!(
            2 * HashSet::<&u32>::from_iter(&drawn).len() > drawn.len(),
            "too few tokens differ: {drawn:?}"
        );
        let tokens = [&request.prompt[..], &drawn].concat();
        let expected = reference.logprobs(&tokens);
        let compare =
            |position: usize, found: &Logprobs, errors: &mut Vec<f64>| {
                assert_eq!((found.token, found.top.len()), (tokens[position], 5));
                let entries = found.top.iter().copied().chain([(found.token, found.logprob)]);
                errors.extend(entries.map(|(token, logprob)| {
                    f64::from(logprob - expected[position - 1][token as usize]).abs()
                }));
            };
        if request.prompt_logprobs.is_some() {
            let scores = updates[0].prompt_logprobs.as_ref().unwrap();
            assert_eq!(scores.len(), request.prompt.len() - 1);
            (1..).zip(scores).for_each(|(position, score)| compare(position, score, &mut prefill));
        }
        for (index, update) in updates.iter().enumerate() {
            let errors = if index == 0 { &mut prefill } else { &mut decode };
            compare(request.prompt.len() + index, update.logprobs.as_ref().unwrap(), errors);
        }
    }
    Errors::new(&prefill, &decode)
}

/// Runs the requests, and asserts that tuned kernels did it.
pub(crate) fn run_on_tuned_kernels(engine: &Engine, requests: &[Request]) -> Vec<Vec<Update>> {
    let before = engine.kernels().unwrap();
    let answers = crate::run(engine, requests);
    let after = engine.kernels().unwrap();

    assert!(after.used.iter().all(|kernel| kernel.form == Form::Tuned), "{after:?}");
    for op in ["Linear", "Attention"] {
        let [before, after] = [&before, &after].map(|kernels| {
            kernels
                .used
                .iter()
                .filter(|kernel| kernel.op.name() == op)
                .map(|kernel| kernel.launches)
                .sum::<u64>()
        });
        assert!(after > before, "no {op} kernel ran");
    }
    assert!(
        after.graph_replays.is_none() || after.graph_replays > before.graph_replays,
        "no graph was replayed"
    );
    answers
}

/// The same, and asserts that they came within the bounds of their format.
pub(crate) fn assert_agrees(
    engine: &Engine,
    reference: &Reference,
    requests: &[Request],
) -> Vec<Vec<Update>> {
    let answers = run_on_tuned_kernels(engine, requests);
    let errors = errors(reference, requests, &answers);
    println!("{} on {}: {errors:.4?}", engine.info().dtype, engine.info().device.name);
    assert!(errors.are_within(Spread::allowed_in(&engine.info().dtype.to_string())), "{errors:?}");
    answers
}

/// Asserts that `answers` are outside the bound of a reference that makes any one of `mistakes`.
pub(crate) fn assert_tells_apart(
    mut reference: Reference,
    mistakes: &[Mistake],
    requests: &[Request],
    answers: &[Vec<Update>],
) {
    for &mistake in mistakes {
        reference.mistake = Some(mistake);
        let errors = errors(&reference, requests, answers);
        println!("{mistake:?}: {errors:.4?}");
        assert!(errors.are_plainly_wrong(), "{mistake:?} would pass: {errors:?}");
    }
}

/// Asserts that the reference gives the last of `tokens` the logprobs that transformers does.
pub(crate) fn assert_matches_transformers(reference: &Reference, tokens: &[u32], expected: &[f32]) {
    let logprobs = reference.logprobs(tokens);
    for (position, expected) in (tokens.len() - expected.len()..).zip(expected) {
        let found = logprobs[position - 1][tokens[position] as usize];
        assert!((found - expected).abs() < 1e-3, "token {position} has {found}, not {expected}");
    }
}
