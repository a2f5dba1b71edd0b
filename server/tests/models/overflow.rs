//! Values at either end of the range of f16, and values that are not numbers.

use everyarch_engine::{DType, Quantization};

use crate::agreement::{Errors, Spread};
use crate::comparison::{assert_agrees, assert_tells_apart, request};
use crate::random::{POISON, Random, RandomModel};
use crate::reference::Mistake;
use crate::{device, start};

#[test]
fn a_bf16_model_whose_activations_pass_65504_stays_right_in_f16() {
    let backend = device();
    // The largest gated activation is some millions. gfx90a flushes subnormals, which leaves its f16 a
    // range of one million; it runs such a model in bf16 unless it is told otherwise.
    let model = RandomModel::loud(if backend.info().backend == "rocm" { 16 } else { 18 });
    let engine = start(backend, &model.checkpoint(), |options| options.dtype = Some(DType::F16));
    let mut random = Random(11);
    let requests = [request(random.tokens(75), 8, true), request(random.tokens(3), 8, false)];
    let reference = model.reference();
    let answers = assert_agrees(&engine, &reference, &requests);
    // Clamping would change nothing if the values were within the range.
    assert_tells_apart(reference, &[Mistake::ResidualClamped, Mistake::GatedClamped], &requests, &answers);
}

#[test]
fn quantised_weights_whose_activations_pass_65504_stay_right_in_f16() {
    let backend = device();
    let loud = RandomModel::loud(if backend.info().backend == "rocm" { 16 } else { 18 });
    let mut request = request(Random(11).tokens(75), 4, true);
    // Each token wins once and is then penalised, so that both models decode the same four.
    (request.logit_bias, request.repetition_penalty) =
        ((252..256).zip([100.0, 80.0, 60.0, 40.0]).collect(), 10.0);
    let requests = [request];
    // The reference has no quantised weights. Powers of two change no code, so the model without them stands in.
    let cpu = everyarch_backend_cpu::open().unwrap();
    let [got, wanted] = [(backend, loud), (cpu, RandomModel::usual())].map(|(backend, model)| {
        let engine = start(backend, &model.checkpoint(), |options| {
            (options.dtype, options.quantization) = (Some(DType::F16), Some(Quantization::Int8));
        });
        let updates = crate::run(&engine, &requests).remove(0);
        let prompt = updates[0].prompt_logprobs.iter().flatten();
        let scores = prompt.chain(updates.iter().flat_map(|update| &update.logprobs));
        scores.map(|score| f64::from(score.logprob)).collect::<Vec<_>>()
    });
    let errors: Vec<_> = got.iter().zip(&wanted).map(|(got, wanted)| (got - wanted).abs()).collect();
    let errors = Errors::new(&errors[..75], &errors[75..]);
    println!("int8 in float16: {errors:.4?}");
    assert!(errors.are_within(Spread::allowed_in("float16")), "{errors:?}");
}

#[test]
fn an_f16_model_keeps_its_small_activations_by_default_and_in_f16() {
    let model = RandomModel::quiet();
    for dtype in [None, Some(DType::F16)] {
        let engine = start(device(), &model.checkpoint(), |options| options.dtype = dtype);
        assert_agrees(&engine, &model.reference(), &[request(Random(17).tokens(40), 8, true)]);
    }
}

#[test]
fn logits_that_are_not_finite_fail_their_request_and_spoil_no_neighbour_or_heir() {
    let model = RandomModel::poisoned();
    let engine = start(device(), &model.checkpoint(), |options| options.batch_invariant = true);
    let mut random = Random(13);
    let mut sound = request(random.tokens(5), 4, true);
    sound.logit_bias = vec![(POISON, -100.0)];
    let alone = assert_agrees(&engine, &model.reference(), std::slice::from_ref(&sound)).remove(0);

    // One fills its cache with NaN from the prompt. The other draws the poison, and fails a step later.
    let in_prompt = request([vec![POISON], random.tokens(14)].concat(), 4, false);
    let mut drawn = request(random.tokens(2), 4, false);
    (drawn.logit_bias, drawn.temperature) = (vec![(POISON, 100.0)], 0.0);
    let generations = engine.submit_all([in_prompt, sound.clone(), drawn]).unwrap();
    let heard: Vec<Vec<_>> = generations.into_iter().map(Iterator::collect).collect();
    for (updates, tokens) in [(&heard[0], vec![]), (&heard[2], vec![POISON])] {
        let (last, before) = updates.split_last().unwrap();
        assert!(last.as_ref().is_err_and(|error| error.message.contains("not finite")), "{last:?}");
        assert!(before.iter().map(|update| update.as_ref().unwrap().token.unwrap()).eq(tokens));
    }
    assert!(heard[1].iter().map(|update| update.as_ref().unwrap()).eq(&alone));

    // These take over the slots and the blocks of all three.
    for heir in crate::run(&engine, &vec![sound; 3]) {
        assert_eq!(heir, alone);
    }
}
