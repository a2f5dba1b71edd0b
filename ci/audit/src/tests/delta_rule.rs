//! The delta rule in graphs, under the tuner and the self-test, and far into a pool.

use everyarch_backend_api::{BlockId, DType, Limits, Probe, Settings, SlotId, Step, Weights};

use super::graphs::assert_drafts_replay_in;
use super::{Host, Model, PROMPT, assert_close, on};
use crate::rig::{self, FAULT};

fn start(host: &Host) -> Model {
    Model::new(&*host.open(), &host.programs(&rig::qwen3_5(host.cards.len())), Settings::default())
}

#[test]
fn recurrent_layers_replay_a_few_checked_rows_with_the_bits_of_plain_launches() {
    on("2080ti,2080ti", &[], |host| assert_drafts_replay_in(host, &rig::qwen3_5(2)));
}

#[test]
fn a_card_with_slow_chunks_is_tuned_to_take_longer_sequences_a_token_at_a_time() {
    on("a100", &[(FAULT, "slow:delta_rule_scan")], |host| {
        let mut untuned = start(host);
        let wanted = untuned.logits(PROMPT / 2);
        assert!(untuned.has_run("delta_rule_scan"));

        rig::set("EVERYARCH_TUNE_SECONDS", "600");
        let mut tuned = start(host);
        let least: usize = host.winners()["delta rule 1k2v float16"].parse().unwrap();
        assert!((PROMPT / 2 + 1..=PROMPT).contains(&least), "{least}");
        assert_close(&tuned.logits(PROMPT / 2), &wanted);
        assert!(!tuned.has_run("delta_rule_scan"));
        assert_close(&tuned.logits(PROMPT), &wanted);
        assert!(tuned.has_run("delta_rule_scan"));
    });
}

#[test]
fn wrong_products_in_the_chunked_form_fail_the_self_test_and_the_plain_form_serves() {
    on("a100", &[(FAULT, "matrix:delta_rule_scan")], |host| {
        let mut model = start(host);
        assert!(host.take_log().contains("SELF-TEST FAILED: the tuned DeltaRule kernel"));
        assert_close(&model.logits(PROMPT), &model.logits(PROMPT / 7));
        assert!(model.has_run("delta_rule_plain") && !model.has_run("delta_rule_scan"));
    });
}

#[test]
fn a_state_at_the_end_of_a_region_of_sixty_gigabytes_is_its_own() {
    on("a100", &[], |host| {
        let (backend, (program, input, out)) = (host.open(), rig::delta_rule(DType::F16, [1, 1]).unwrap());
        let limits = Limits { sequences: 2, ..rig::limits(40, 64, 1) };
        let block = backend.footprint(&program, &limits, Settings::default()).unwrap().block;
        let limits = Limits { blocks: (60_000_000_000 / block.0) as usize, ..limits };
        let mut runner = backend.prepare(&program, Weights::Random, &limits, Settings::default()).unwrap();
        // Twins in the first block and the last. A wrapped address would be out of bounds, or miss in one form.
        let tables = [0, limits.blocks as u32 - 1].map(|block| [BlockId(block); 2]);
        for (position, tokens) in [(0, 20), (20, 1), (21, 20)] {
            let mut step = Step::default();
            for (slot, table) in (0..).zip(&tables) {
                step.push_sequence(
                    SlotId(slot),
                    position,
                    &vec![0; tokens],
                    [(program.caches()[0], &table[..])],
                );
            }
            let rows = Vec::from_iter((0..tokens * program.shape(input).width).map(|at| (at as f32).sin()));
            Probe(&mut runner).write(input, &rows.repeat(2)).unwrap();
            runner.profile(&step, &mut Default::default()).unwrap();
            let results = Probe(&mut runner).read(out, 2 * tokens).unwrap();
            let (first, last) = results.split_at(results.len() / 2);
            assert!(first == last && first.iter().any(|result| result.abs() > 0.1));
        }
    });
}
