//! Which steps replay a graph, and that they give what their launches would.

use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{
    BlockId, BlockTables, Choice, Limits, Masks, Sampled, Shard, SlotId, Step, StepResult, Weights,
};
use serde_json::Value;

use super::{Host, invariant, on};
use crate::rig;

const PROMPTS: [usize; 3] = [5, 14, 3];
/// Each step's rows for each sequence, all of which are checked, as drafts are.
const DRAFTS: [[usize; 3]; 3] = [[4, 3, 2], [1, 8, 1], [2, 2, 2]];

/// Every answer to the drafts, and how many steps were replayed.
fn check_drafts(host: &Host, config: &Value, graphs: bool) -> (Vec<Sampled>, Option<u64>) {
    let programs = host.programs(config);
    let shards = Vec::from_iter(programs.iter().map(|program| Shard { program, weights: Weights::Random }));
    let blocks = PROMPTS.len() * BlockTables::blocks(programs[0].caches(), 32, 32);
    let limits = Limits { tokens: 32, sequences: 3, outputs: 16, context: 32, blocks };
    let mut settings = invariant();
    settings.graphs = graphs;
    let mut runner = host.open().prepare_shards(&shards, &limits, settings).unwrap();

    let pool = &mut (0..).map(BlockId);
    let tables = PROMPTS.map(|_| BlockTables::new(programs[0].caches(), limits.context, limits.tokens, pool));
    let (mut positions, mut samples, mut result) = ([0; 3], vec![], StepResult::default());
    for counts in [PROMPTS].into_iter().chain(DRAFTS) {
        let mut step = Step::default();
        for (slot, (position, count)) in positions.iter_mut().zip(counts).enumerate() {
            let tokens =
                Vec::from_iter((*position..*position + count).map(|at| ((3 * at + slot) % 32) as u32));
            let rows =
                step.push_sequence(SlotId(slot as u32), *position as u32, &tokens, tables[slot].iter());
            for row in rows.clone().filter(|_| *position > 0) {
                let choice =
                    if row + 1 == rows.end { Choice::Draw(Sampling::GREEDY) } else { Choice::Score(1) };
                step.push_output(row, choice, Some(2), &[]);
            }
            *position += count;
        }
        runner.forward(&step).unwrap();
        runner.sample(&Masks::default()).unwrap();
        runner.wait(&mut result).unwrap();
        samples.extend(&result.samples);
    }
    (samples, runner.graph_replays())
}

fn assert_drafts_replay(host: &Host) {
    // Three rows of eight query heads are more than a decode kernel's tile.
    let (ranks, mut config) = (host.cards.len(), rig::llama(2, 64, 64, 32));
    config["num_attention_heads"] = (8 * ranks).into();
    (config["num_key_value_heads"], config["head_dim"]) = (ranks.into(), 64.into());
    assert_drafts_replay_in(host, &config);
}

pub(super) fn assert_drafts_replay_in(host: &Host, config: &Value) {
    let [(replayed, replays), (launched, none)] =
        [true, false].map(|graphs| check_drafts(host, config, graphs));
    assert_eq!((replays, none), (Some(DRAFTS.len() as u64), Some(0)));
    assert_eq!(replayed.len(), DRAFTS.as_flattened().iter().sum::<usize>());
    assert!(replayed.iter().all(|sample| sample.token.is_some() && sample.logprob < 0.0));
    assert_eq!(replayed, launched);
}

#[test]
fn sequences_of_a_few_checked_rows_replay_a_graph_with_the_bits_of_plain_launches() {
    on("a100", &[], assert_drafts_replay);
}

#[test]
fn sequences_of_a_few_checked_rows_replay_a_graph_on_two_ranks() {
    on("2080ti,2080ti", &[], assert_drafts_replay);
}
