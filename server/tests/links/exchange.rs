//! A program of nothing but collectives, and what it must give.

use everyarch_backend_api::{
    Backend, DType, Limits, Masks, Precision, Probe, Program, ProgramBuilder, Rank, Result, Rows, Runner,
    Settings, Shard, SlotId, Step, StepResult, Value, Weights,
};

/// Odd, so that rows have padding and no rank's columns but the first's are aligned.
const WIDTH: usize = 1001;
const PART_WIDTH: usize = 37;
const SEQUENCES: usize = 4;

/// One rank's program. A write goes to every rank, so each has an input for all and reads only its own.
pub(crate) struct Exchange {
    pub(crate) program: Program,
    terms: Vec<Value>,
    parts: Vec<Value>,
    /// Every rank's sum side by side, because only the first rank can be read.
    sums: Value,
    whole: Value,
}

impl Exchange {
    pub(crate) fn new(dtype: DType, rank: Rank) -> Self {
        let builder = ProgramBuilder::for_rank(dtype, rank);
        let inputs = |width| {
            let values: Vec<_> =
                (0..rank.count).map(|_| builder.input(Rows::Tokens, width, Precision::Full)).collect();
            (values.clone(), values[rank.index])
        };
        let ((terms, term), (parts, part)) = (inputs(WIDTH), inputs(PART_WIDTH));
        let sums = builder.all_gather(builder.all_reduce(term), rank.count * WIDTH);
        let whole = builder.all_gather(part, rank.count * PART_WIDTH - 1);
        Self { program: builder.finish().unwrap(), terms, parts, sums, whole }
    }
}

pub(crate) fn limits(tokens: usize) -> Limits {
    Limits { tokens, sequences: SEQUENCES, outputs: 1, context: tokens, blocks: tokens }
}

/// `rows` tokens: a decode step if there are few, and a prompt if not.
fn step(rows: usize) -> Step {
    let mut step = Step::default();
    let sequences = if rows <= SEQUENCES { rows } else { 1 };
    for slot in 0..sequences {
        step.push_sequence(SlotId(slot as u32), 0, &vec![0; rows / sequences], []);
    }
    step
}

fn noise(seed: usize, index: usize) -> u32 {
    let mixed = ((seed << 32 | index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32
}

pub(crate) struct Ranks {
    pub(crate) runner: Runner,
    first: Exchange,
    steps: usize,
}

impl Ranks {
    pub(crate) fn prepare(
        backend: &dyn Backend,
        dtype: DType,
        tokens: usize,
        settings: Settings,
    ) -> Result<Self> {
        let count = backend.ranks();
        let mut exchanges: Vec<_> =
            (0..count).map(|index| Exchange::new(dtype, Rank { index, count })).collect();
        let shards: Vec<_> = exchanges
            .iter()
            .map(|exchange| Shard { program: &exchange.program, weights: Weights::Random })
            .collect();
        let runner = backend.prepare_shards(&shards, &limits(tokens), settings)?;
        Ok(Self { runner, first: exchanges.swap_remove(0), steps: 0 })
    }

    /// Queues a step on the inputs as they are.
    pub(crate) fn start(&mut self, rows: usize) -> Result<()> {
        self.runner.forward(&step(rows))?;
        self.runner.sample(&Masks::default())
    }

    /// Runs a step on fresh values, and compares every bit of every rank's results with the documented sum.
    pub(crate) fn check_step(&mut self, rows: usize) -> Result<()> {
        let Exchange { terms, parts, sums, whole, program } = &self.first;
        let (count, dtype, sums, whole) = (terms.len(), program.dtype(), *sums, *whole);
        self.steps += 1;
        // NCCL rounds after each addition, so it gets terms whose sums are exact. Ours pass the range of f16.
        let is_exact = self.runner.collectives().unwrap().contains("CCL");
        let term = |bits: u32| match is_exact {
            true => (bits % 31) as f32 - 15.0,
            false => f32::from_bits(bits & 0x807f_ffff | (127 + (bits >> 23) % 17) << 23),
        };
        let inputs = |seed, width| -> Vec<Vec<f32>> {
            let input = |rank| (0..rows * width).map(|index| term(noise(seed + rank, index))).collect();
            (0..count).map(input).collect()
        };
        let (given_terms, given_parts) =
            (inputs(100 * self.steps, WIDTH), inputs(100 * self.steps + 50, PART_WIDTH));
        for (&input, values) in terms.iter().zip(&given_terms).chain(parts.iter().zip(&given_parts)) {
            Probe(&mut self.runner).write(input, values)?;
        }
        self.start(rows)?;
        self.runner.wait(&mut StepResult::default())?;

        // Any power of two gives these bits, if it keeps the values in range.
        let round = |value: f32| dtype.round(value / 256.0) * 256.0;
        for (index, &found) in Probe(&mut self.runner).read(sums, rows)?.iter().enumerate() {
            let (row, rank, column) = (index / (count * WIDTH), index / WIDTH % count, index % WIDTH);
            let sum = round(given_terms.iter().map(|terms| round(terms[row * WIDTH + column])).sum());
            assert_eq!(found, sum, "rank {rank}'s sum in column {column} of row {row} of {rows}");
        }
        let width = count * PART_WIDTH - 1;
        for (index, &found) in Probe(&mut self.runner).read(whole, rows)?.iter().enumerate() {
            let (row, column) = (index / width, index % width);
            let given = given_parts[column / PART_WIDTH][row * PART_WIDTH + column % PART_WIDTH];
            assert_eq!(found, given, "column {column} of row {row} of {rows}");
        }
        Ok(())
    }
}
