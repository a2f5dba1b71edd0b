//! A whole model's cost in some steps, as the sum of its ops' own.

use std::ops::Range;

use everyarch_backend_api::ops::Experts;
use everyarch_backend_api::{Cost, Op, OpKind, Program, Work};

/// Some steps, of which only the sum is known.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    /// The sum.
    pub work: Work,
    /// How many there are. A fraction describes a mean.
    pub count: f64,
}

impl Steps {
    /// A single step.
    pub fn one(work: Work) -> Self {
        Self { work, count: 1.0 }
    }

    /// The mean step, to the nearest counts.
    pub fn mean(&self) -> Work {
        self.work.zip(self.work, |sum, _| (sum as f64 / self.count).round() as u64)
    }

    /// An op reads its weights again in each step that has rows for it, and more rows reach more experts. So as
    /// not to count too many, all prompts are taken to have come in as few steps as they could.
    fn weight_bytes(&self, op: Op, program: &Program) -> f64 {
        let (rows, sequences) =
            (self.work.rows(program.shape(op.result()).rows) as f64, self.work.sequences as f64);
        let of_steps = |count: f64, rows: f64| {
            let mut work = Work::default();
            [work.tokens, work.outputs] = [(rows / count).round() as u64; 2];
            if count > 0.0 { count * op.cost(program, &work).weight_bytes } else { 0.0 }
        };
        let count = self.count.min(rows);
        let decodes = (count.min(sequences) - 1.0).max(0.0);
        let decoded = decodes * (sequences.min(rows) / count).max(1.0);
        of_steps(decodes, decoded) + of_steps(count - decodes, rows - decoded)
    }
}

/// The least that one rank must move and compute.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals {
    /// What the matmuls read.
    pub weight_bytes: f64,
    /// The arithmetic of ops that read weights.
    pub matmul_operations: f64,
    /// The part of it that is on 8-bit integers.
    pub int8_operations: f64,
    /// What attention reads.
    pub cache_bytes: f64,
    /// What recurrent layers read and write.
    pub state_bytes: f64,
    /// The arithmetic of the other ops.
    pub attention_operations: f64,
    /// What norms, RoPE and the other ops with no matrix arithmetic move.
    pub elementwise_bytes: f64,
    /// What the collectives send.
    pub link_bytes: f64,
}

/// Ops that cost the same in any step, such as those of layers that are alike.
#[derive(Clone, Debug)]
struct Group {
    rank: usize,
    op: Op,
    /// Its cost in a step whose counts all differ, which tells groups apart, and what sort of op it is.
    key: Cost,
    /// The mean over the ranks.
    calls: f64,
}

impl Group {
    /// Adds `calls` of its op, each of which has this `cost`.
    fn add_to(&self, totals: &mut Totals, cost: Cost, calls: f64) {
        if self.key.link_bytes > 0.0 {
            totals.link_bytes += calls * cost.link_bytes;
        } else if self.key.operations == 0.0 {
            totals.elementwise_bytes += calls * cost.bytes();
        } else if self.key.weight_bytes > 0.0 {
            totals.weight_bytes += calls * cost.weight_bytes;
            totals.matmul_operations += calls * cost.operations;
            totals.int8_operations += calls * cost.int8_operations;
        } else {
            let is_state = self.op.kind() == OpKind::DeltaRule;
            *if is_state { &mut totals.state_bytes } else { &mut totals.cache_bytes } +=
                calls * cost.cache_bytes;
            totals.attention_operations += calls * cost.operations;
        }
    }
}

/// Prices steps of a model. The ranks share its work equally.
#[derive(Clone, Debug)]
pub struct ProgramCost {
    programs: Vec<Program>,
    /// Each distinct op is asked only once.
    groups: Vec<Group>,
    /// The group of each op, rank after rank.
    places: Vec<usize>,
}

impl ProgramCost {
    /// For a model with one program on each rank, of which there is at least one.
    pub fn new(programs: &[Program]) -> Self {
        let mut probe = Work::default();
        [probe.outputs, probe.sequences, probe.tokens] = [2, 3, 5];
        [probe.window_reads, probe.kv_reads, probe.window_pairs, probe.pairs] = [101, 1009, 503, 5003];
        let (mut groups, calls) = (Vec::<Group>::new(), 1.0 / programs.len() as f64);
        let mut places = vec![];
        for (rank, program) in programs.iter().enumerate() {
            for &op in program.ops() {
                let key = op.cost(program, &probe);
                let place = groups.iter().position(|group| group.key == key && group.op.kind() == op.kind());
                places.push(place.unwrap_or(groups.len()));
                match place {
                    Some(place) => groups[place].calls += calls,
                    None => groups.push(Group { rank, op, key, calls }),
                }
            }
        }
        Self { programs: programs.into(), groups, places }
    }

    /// The first rank's.
    pub fn program(&self) -> &Program {
        &self.programs[0]
    }

    /// The model's sliding window, which [`Work`] must be counted with.
    pub fn window(&self) -> Option<usize> {
        self.programs[0].window()
    }

    /// The sum over all ops in `steps`.
    pub fn totals(&self, Steps { work, count }: Steps) -> Totals {
        let mut totals = Totals::default();
        for group @ &Group { rank, op, calls, .. } in &self.groups {
            let program = &self.programs[rank];
            let mut cost = op.cost(program, &work);
            if cost.weight_bytes > 0.0 && count != 1.0 {
                cost.weight_bytes = Steps { work, count }.weight_bytes(op, program);
            }
            group.add_to(&mut totals, cost, calls);
        }
        totals
    }

    /// The sum over some of the first rank's ops, in one step.
    pub fn totals_of(&self, ops: Range<usize>, work: &Work) -> Totals {
        let mut totals = Totals::default();
        for group in self.places[ops].iter().map(|&place| &self.groups[place]) {
            group.add_to(&mut totals, group.op.cost(self.program(), work), 1.0);
        }
        totals
    }

    /// The share of a layer's experts that one token passes over. 0 for a dense model.
    pub fn unchosen_experts(&self) -> f64 {
        let share = |group: &Group| match group.op {
            Op::Experts(Experts { mixture, .. }) => Some(
                1.0 - mixture.routing.chosen as f64 / mixture.routed.count(&self.programs[group.rank]) as f64,
            ),
            _ => None,
        };
        self.groups.iter().find_map(share).unwrap_or(0.0)
    }

    /// What one more token of context, and one more pair of a query and a key, add to a step: in the layers
    /// that see every token, and in those with a window.
    pub fn attention_slopes(&self) -> [Totals; 2] {
        let mut token = Work::default();
        token.tokens = 1;
        let (mut full, mut window, recurrent) =
            (token, token, self.totals(Steps::one(token)).attention_operations);
        [full.kv_reads, full.pairs, window.window_reads, window.window_pairs] = [1; 4];
        [full, window].map(|work| {
            let totals = self.totals(Steps::one(work));
            Totals { attention_operations: totals.attention_operations - recurrent, ..totals }
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use everyarch_backend_api::ops::{Mixture, Mlps, Norm, Recurrence, Routing};
    use everyarch_backend_api::{
        Activation, DType, Encoding, KvFormat, KvGroup, Packing, Precision, ProgramBuilder, Rank, Rope, Rows,
        StateGroup,
    };

    use super::*;

    /// A layer for each of `windows`, with 4 heads of 8 over 2 KV heads, and an output head of 100 x 32.
    pub(in crate::cost) fn model(windows: &[Option<usize>]) -> Program {
        let p = ProgramBuilder::new(DType::BF16);
        let mut x = p.input(Rows::Tokens, 32, Precision::Model);
        for &window in windows {
            let mut group = KvGroup::new(1, 4, 2, Rope::new(vec![1.0; 4]));
            group.window = window;
            x = p.attention(p.rope_and_cache(p.linear(x, p.matrix(64, 32)), p.kv_group(group).layer(0)));
        }
        p.sample(p.full_linear(p.gather_rows(x), p.matrix(100, 32)));
        p.finish().unwrap()
    }

    /// A recurrent layer of two heads of 8 x 8, and 2 of 16 experts of 3 x 16 x 4 weights each, with no head.
    pub(in crate::cost) fn hybrid() -> Program {
        let p = ProgramBuilder::new(DType::BF16);
        let shape =
            StateGroup { layers: 1, key_heads: 1, value_heads: 2, key_size: 8, value_size: 8, taps: 1 };
        let (layer, convolution, norm) =
            (p.state_layer(shape), p.gain(32), Norm { gain: p.gain(8), epsilon: 1e-6 });
        let (log_rates, step_biases, gate) = (p.bias(2), p.bias(2), Activation::Silu);
        let x = p.input(Rows::Tokens, 52, Precision::Model);
        let x = p.delta_rule(x, x, Recurrence { layer, convolution, log_rates, step_biases, norm, gate });
        let [gate_up, down] =
            [[8, 16], [16, 4]].map(|[rows, columns]| p.stacked(16, rows, columns, Encoding::Dense));
        let routing = Routing { chosen: 2, renormalised: true, factors: None };
        let routed = Mlps { gate_up, down, biases: None };
        let mixture = Mixture { routed, routing, shared: None, activation: gate, limit: None, scale: 1.0 };
        let _ = p.experts(x, p.input(Rows::Tokens, 16, Precision::Full), mixture);
        p.finish().unwrap()
    }

    #[test]
    fn a_token_reads_only_its_experts_and_a_step_moves_each_state_once() {
        let (cost, expert) = (ProgramCost::new(&[hybrid()]), 2.0 * 3.0 * 16.0 * 4.0);
        let totals = |work, count| cost.totals(Steps { work, count });
        let (token, prompt) = (Work::sequence(900, 1, 1, None), Work::sequence(0, 900, 1, None));
        assert_eq!(totals(token, 1.0).weight_bytes, 2.0 * expert);
        assert_eq!(totals(token * 2, 1.0).weight_bytes, 3.75 * expert);
        assert_eq!(totals(prompt, 1.0).matmul_operations, 900.0 * 2.0 * expert);
        // A prompt reaches every expert in each of its chunks, and does not make its decodes reach more.
        assert_eq!(totals(prompt, 3.0).weight_bytes, 3.0 * 16.0 * expert);
        assert_eq!(totals(prompt + token * 50, 51.0).weight_bytes, (16.0 + 50.0 * 2.0) * expert);
        assert_eq!(totals(prompt + token * 3, 1.0).state_bytes, 4.0 * 2.0 * (2.0 * 8.0 * 8.0 * 4.0));
        assert_eq!(cost.attention_slopes()[0].attention_operations, 0.0);
    }

    #[test]
    fn each_layer_counts_only_the_keys_that_it_sees() {
        let cost = ProgramCost::new(&[model(&[Some(4), Some(4), None])]);
        let totals = cost.totals(Steps::one(Work::sequence(5, 3, 1, cost.window())));
        assert_eq!(totals.weight_bytes, 2.0 * (3.0 * 64.0 + 100.0) * 32.0);
        assert_eq!(totals.matmul_operations, 2.0 * (3.0 * 3.0 * 64.0 + 100.0) * 32.0);
        // Positions 5 to 7 see keys 2 to 7 through the window, and a token has 64 bytes in a layer.
        assert_eq!(totals.cache_bytes, (2.0 * 6.0 + 8.0) * 64.0);
        assert_eq!(totals.attention_operations, 4.0 * 32.0 * (2.0 * 3.0 * 4.0 + 6.0 + 7.0 + 8.0));
    }

    #[test]
    fn a_sum_of_steps_costs_what_its_steps_do_and_reads_the_head_only_for_outputs() {
        let cost = ProgramCost::new(&[model(&[Some(40), None])]);
        let window = cost.window();
        let prefill = [Work::sequence(0, 20, 0, window), Work::sequence(20, 10, 1, window)];
        let steps: Vec<_> =
            prefill.into_iter().chain((30..50).map(|at| Work::sequence(at, 1, 1, window))).collect();
        let work = prefill[0] + prefill[1] + Work::decodes(30, 20, window);
        let whole = cost.totals(Steps { work, count: 22.0 });
        let parts: [fn(Totals) -> f64; 4] =
            [|t| t.weight_bytes, |t| t.matmul_operations, |t| t.cache_bytes, |t| t.attention_operations];
        for part in parts {
            assert_eq!(
                part(whole),
                steps.iter().map(|&work| part(cost.totals(Steps::one(work)))).sum::<f64>()
            );
        }
        assert_eq!(whole.weight_bytes, 2.0 * (22.0 * 2.0 * 64.0 + 21.0 * 100.0) * 32.0);
    }

    #[test]
    fn packed_operands_count_as_stored_and_collectives_by_what_they_send() {
        let p = ProgramBuilder::for_rank(DType::F16, Rank { index: 0, count: 2 });
        let mut group = KvGroup::new(1, 4, 2, Rope::new(vec![1.0; 4]));
        (group.window, group.format) = (Some(4), KvFormat::Int8);
        let input = p.gather_columns(p.input(Rows::Tokens, 50, Precision::Model), vec![0; 40]);
        let qkv = p.linear(input, p.encoded(64, 40, Encoding::Integer(Packing { bits: 4, group: 32 })));
        let attended = p.attention(p.rope_and_cache(qkv, p.kv_group(group).layer(0)));
        let _ = p.all_gather(p.all_reduce(p.full_linear(attended, p.matrix(10, 32))), 19);
        let (program, work) = (p.finish().unwrap(), Work::sequence(5, 3, 0, Some(4)));
        let bytes: Vec<_> =
            program.ops().iter().map(|op| op.cost(&program, &work).bytes() as usize).collect();

        assert_eq!(bytes[0], 4 * 40 + 2 * 2 * 3 * 40);
        // Each row has 20 bytes of codes, and two groups with a scale and half a byte of zero.
        assert_eq!(bytes[1], 64 * (20 + 5) + 2 * 3 * (40 + 64));
        // A token has four heads of eight codes and a scale.
        assert_eq!(bytes[2..4], [3 * (2 * 64 + 2 * 32 + 40), 6 * 40 + 2 * 2 * 3 * 32]);
        assert_eq!(bytes[5..], [2 * 4 * 3 * 10, 4 * 3 * (10 + 19)]);
        // Of two ranks, each sends half of its 16-bit terms, half of the sums, and then its f32 columns.
        assert_eq!(ProgramCost::new(&[program]).totals(Steps::one(work)).link_bytes, 30.0 * (2.0 + 4.0));
    }
}
