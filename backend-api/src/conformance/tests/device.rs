//! A backend made of the reference, which rounds as a device does and can be given one fault.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use crate::conformance::data::Random;
use crate::conformance::reference::{Machine, masks_as_biases};
use crate::sampling::Sampling;
use crate::{
    Backend, BufferId, Bytes, Choice, DType, DeviceInfo, Epilogue, Error, ErrorKind, Footprint, Form,
    KernelUse, KvFormat, LAST_SAMPLED, Limits, Masks, Memory, NO_COLUMN, Op, Peaks, Precision, Program,
    QuantisedRows, Result, Rows, Runner, Sampled, Settings, Shard, Step, WeightId, WeightKind, WeightReader,
    Weights, join_ranks,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    DropsBias,
    RoundsFullProducts,
    WideOverflows,
    LastColumnOfLargeTilesIsNan,
    ProductsDependOnTheBatch,
    IgnoresEpsilon,
    AttendsOneKeyShort,
    ReadsLayerZero,
    SortsBlockTables,
    TopKKeepsOneMore,
    IgnoresTopP,
    IgnoresMinP,
    IgnoresMasks,
    ForgetsRestores,
    SeedsByRow,
    NanBecomesTokenZero,
    LastSampledIsZero,
    FallsBackToPlain,
    NeverReplays,
    LosesTheDevice,
    ZerosAreOneTooLarge,
    LastGroupTakesTheFirstsScale,
    GathersColumnZeroForNone,
    IgnoresHeadNorms,
    KeysTakeTheQueriesGains,
    IgnoresMagnitude,
    WindowIsOneShort,
    WindowIsOneLong,
    KeepsAnInt8CacheExactly,
    CacheTurnsNanToZero,
    RefusesQuantisedWeights,
    LeavesOutARank,
    GathersBackwards,
    GathersRoundedValues,
    RanksRoundDifferently,
    SumsDependOnTheBatch,
}

pub(super) struct Device {
    pub(super) info: DeviceInfo,
    pub(super) ranks: usize,
    pub(super) free: Bytes,
    /// The fault is only in the tuned form.
    pub(super) spares_plain: bool,
    bug: Option<Bug>,
}

impl Device {
    pub(super) fn new(dtypes: &'static [DType], bug: Option<Bug>) -> Self {
        Self {
            info: DeviceInfo { backend: "test", name: "reference".into(), detail: String::new(), dtypes },
            ranks: 1,
            free: Bytes(1 << 30),
            spares_plain: false,
            bug,
        }
    }

    fn runner(
        &self,
        shard: &Shard<'_>,
        limits: &Limits,
        mut settings: Settings,
        exchange: &Arc<Exchange>,
    ) -> Result<Box<dyn Runner>> {
        let bug = self.bug.filter(|_| settings.form == Form::Tuned || !self.spares_plain);
        let mut program = shard.program.clone();
        for group in &mut program.kv_groups {
            match bug {
                Some(Bug::IgnoresMagnitude) => group.rope.magnitude = 1.0,
                Some(Bug::WindowIsOneShort) => group.window = group.window.map(|keys| keys.max(2) - 1),
                Some(Bug::WindowIsOneLong) => group.window = group.window.map(|keys| keys + 1),
                Some(Bug::KeepsAnInt8CacheExactly) => group.format = KvFormat::Model,
                _ => {}
            }
        }
        if bug == Some(Bug::GathersColumnZeroForNone) {
            program
                .orders
                .iter_mut()
                .flatten()
                .filter(|column| **column == NO_COLUMN)
                .for_each(|column| *column = 0);
        }
        let machine = match shard.weights {
            Weights::Stored(reader) => Machine::new(&program, &Unpacking(reader, &program, bug), limits)?,
            Weights::Random => Machine::new(&program, &RandomWeights(&program), limits)?,
        };
        if bug == Some(Bug::FallsBackToPlain) {
            settings.form = Form::Plain;
        }
        let (limits, exchange) = (*limits, exchange.clone());
        Ok(Box::new(Rounding {
            machine,
            limits,
            settings,
            bug,
            exchange,
            step: Step::default(),
            results: VecDeque::new(),
            replays: 0,
        }))
    }
}

/// Where ranks leave their contributions to a collective.
struct Exchange {
    places: Mutex<Vec<Vec<f32>>>,
    barrier: Barrier,
}

impl Exchange {
    fn swap(&self, rank: usize, own: Vec<f32>) -> Vec<Vec<f32>> {
        self.places.lock().unwrap()[rank] = own;
        self.barrier.wait();
        let all = self.places.lock().unwrap().clone();
        self.barrier.wait();
        all
    }
}

/// Rounds scales to the program's format.
struct Unpacking<'a>(&'a dyn WeightReader, &'a Program, Option<Bug>);

impl WeightReader for Unpacking<'_> {
    fn read(&self, id: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        self.0.read(id, rows, dtype, out)
    }

    fn read_quantised(&self, id: WeightId, rows: Range<usize>, out: QuantisedRows<'_>) -> Result<()> {
        let (QuantisedRows { codes, zeros, scales }, count) = (out, rows.len());
        self.0.read_quantised(id, rows, QuantisedRows { codes, zeros, scales })?;
        scales.iter_mut().for_each(|scale| *scale = self.1.dtype().round(*scale));
        let groups = scales.len() / count;
        match self.2 {
            Some(Bug::ZerosAreOneTooLarge) => {
                zeros.iter_mut().for_each(|zero| *zero = zero.saturating_add(1))
            }
            Some(Bug::LastGroupTakesTheFirstsScale) => {
                scales.chunks_mut(groups).for_each(|row| row[groups - 1] = row[0])
            }
            _ => {}
        }
        Ok(())
    }
}

struct RandomWeights<'a>(&'a Program);

impl WeightReader for RandomWeights<'_> {
    fn read(&self, id: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        let (weight, mut random) = (self.0.weight(id), Random::new(id.index(), rows.start));
        let value = |_| match weight.kind {
            WeightKind::Matrix => self.0.dtype().round(random.value() / (weight.columns as f32).sqrt()),
            WeightKind::Quantised(_) => unreachable!("codes are read apart"),
            WeightKind::Gain => 1.0,
            WeightKind::Bias => 0.0,
        };
        dtype.encode(&(0..rows.len() * weight.columns).map(value).collect::<Vec<_>>(), out);
        Ok(())
    }

    fn read_quantised(&self, id: WeightId, rows: Range<usize>, out: QuantisedRows<'_>) -> Result<()> {
        let (weight, mut random) = (self.0.weight(id), Random::new(id.index(), rows.start));
        let WeightKind::Quantised(packing) = weight.kind else { unreachable!("{weight:?} has no codes") };
        let zero = 1 << (packing.bits - 1);
        out.codes.fill_with(|| random.below(1 << packing.bits) as u8);
        out.zeros.fill(zero);
        out.scales.fill((3.0 / weight.columns as f32).sqrt() / f32::from(zero));
        Ok(())
    }
}

impl Backend for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn memory(&self) -> Result<Memory> {
        Ok(Memory { total: Bytes(1 << 30), free: self.free })
    }

    fn peaks(&self) -> Result<Peaks> {
        Err(Error::new(ErrorKind::Unsupported, "the reference has no rates"))
    }

    fn footprint(&self, program: &Program, _: &Limits, _: Settings) -> Result<Footprint> {
        let is_quantised =
            program.weights().any(|(_, weight)| matches!(weight.kind, WeightKind::Quantised(_)));
        if is_quantised && self.bug == Some(Bug::RefusesQuantisedWeights) {
            return Err(Error::new(ErrorKind::Unsupported, "no quantised weights"));
        }
        Ok(Footprint { weights: Bytes(0), scratch: Bytes(1000), block: Bytes(0) })
    }

    fn prepare(
        &self,
        program: &Program,
        weights: Weights<'_>,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Box<dyn Runner>> {
        self.prepare_shards(&[Shard { program, weights }], limits, settings)
    }

    fn prepare_shards(
        &self,
        shards: &[Shard<'_>],
        limits: &Limits,
        settings: Settings,
    ) -> Result<Box<dyn Runner>> {
        let count = shards.len();
        let exchange =
            Arc::new(Exchange { places: Mutex::new(vec![vec![]; count]), barrier: Barrier::new(count) });
        let runners = shards.iter().map(|shard| self.runner(shard, limits, settings, &exchange));
        let mut runners = runners.collect::<Result<Vec<_>>>()?;
        if count == 1 { Ok(runners.remove(0)) } else { join_ranks(runners, || {}) }
    }
}

struct Rounding {
    machine: Machine,
    limits: Limits,
    settings: Settings,
    bug: Option<Bug>,
    exchange: Arc<Exchange>,
    /// The one that awaits `sample`.
    step: Step,
    results: VecDeque<Vec<Sampled>>,
    replays: u64,
}

impl Rounding {
    fn misread(&self, step: &mut Step) {
        for (row, output) in step.outputs.iter_mut().enumerate() {
            let Choice::Draw(Sampling { top_k, top_p, min_p, seed, .. }) = &mut output.choice else {
                continue;
            };
            match self.bug {
                Some(Bug::TopKKeepsOneMore) if *top_k > 1 => *top_k = top_k.saturating_add(1),
                Some(Bug::IgnoresTopP) => *top_p = 1.0,
                Some(Bug::IgnoresMinP) => *min_p = 0.0,
                Some(Bug::SeedsByRow) => *seed ^= row as u64,
                _ => {}
            }
        }
        match self.bug {
            Some(Bug::ForgetsRestores) => step.restores.clear(),
            Some(Bug::LastSampledIsZero) => {
                step.tokens.iter_mut().filter(|token| **token == LAST_SAMPLED).for_each(|token| *token = 0);
            }
            _ => {}
        }
    }

    /// Every rank's contribution as it arrives here, if `op` is a collective.
    fn contributions(&self, op: Op, step: &Step) -> Vec<Vec<f32>> {
        let Some(own) = self.machine.contribution(op) else { return vec![] };
        let (dtype, rank) = (self.machine.program.dtype(), self.machine.program.rank().index);
        let mut all = self.exchange.swap(rank, own);
        let is_sum = matches!(op, Op::AllReduce { .. });
        for (from, values) in all.iter_mut().enumerate() {
            let travel = |value: &mut f32| {
                *value = match (is_sum, self.bug) {
                    (true, Some(Bug::LeavesOutARank)) if from == 1 => 0.0,
                    (true, Some(Bug::RanksRoundDifferently)) if from == rank => *value,
                    (true, Some(Bug::SumsDependOnTheBatch)) if step.tokens.len() == 1 => *value,
                    (true, Some(Bug::WideOverflows)) => dtype.round(*value),
                    (true, _) | (_, Some(Bug::GathersRoundedValues)) => dtype.round(*value / 16.0) * 16.0,
                    (false, _) => *value,
                };
            };
            values.iter_mut().for_each(travel);
        }
        if self.bug == Some(Bug::GathersBackwards) {
            all.reverse();
        }
        all
    }

    fn run(&mut self, mut op: Op, step: &Step) {
        let mut step = step.clone();
        match (self.bug, &mut op) {
            (Some(Bug::DropsBias), Op::Linear { epilogue: epilogue @ Epilogue::Bias(_), .. }) => {
                *epilogue = Epilogue::None;
            }
            (Some(Bug::IgnoresEpsilon), Op::AddRmsNorm { epsilon, .. }) => *epsilon = 1e-12,
            (Some(Bug::IgnoresHeadNorms), Op::RopeStoreKv { norms, .. }) => *norms = None,
            (Some(Bug::KeysTakeTheQueriesGains), Op::RopeStoreKv { norms: Some(norms), .. }) => {
                norms.key = norms.query
            }
            (Some(Bug::CacheTurnsNanToZero), Op::RopeStoreKv { qkv, .. }) => {
                let values = self.machine.buffers[qkv.index()].iter_mut();
                values.filter(|value| value.is_nan()).for_each(|value| *value = 0.0);
            }
            (Some(Bug::ReadsLayerZero), Op::Attention { kv, .. }) => kv.layer = 0,
            (Some(Bug::AttendsOneKeyShort), Op::Attention { .. }) => {
                step.sequences.iter_mut().filter(|s| s.position > 64).for_each(|s| s.position -= 1);
            }
            (Some(Bug::SortsBlockTables), Op::Attention { .. }) => {
                step.sequences.iter().for_each(|s| step.blocks[s.blocks.clone()].sort());
            }
            _ => {}
        }
        let ranks = self.contributions(op, &step);
        let out = self.machine.run(op, &step, &ranks);
        let (dtype, buffer) = (self.machine.program.dtype(), self.machine.program.buffer(out));
        let rows = if buffer.rows == Rows::Tokens { step.tokens.len() } else { step.outputs.len() };
        let bug = self.bug.filter(|_| matches!(op, Op::Linear { .. }));
        let values = &mut self.machine.buffers[out.index()];
        for value in values.iter_mut() {
            *value = match (buffer.precision, bug) {
                (Precision::Model, _) | (_, Some(Bug::RoundsFullProducts)) => dtype.round(*value),
                (Precision::Wide, Some(Bug::WideOverflows)) => dtype.round(*value),
                (Precision::Wide, _) => dtype.round(*value / 16.0) * 16.0,
                (Precision::Full, Some(Bug::ProductsDependOnTheBatch)) if rows > 16 => value.next_up(),
                (Precision::Full, _) => *value,
            };
        }
        if bug == Some(Bug::LastColumnOfLargeTilesIsNan) && rows > 128 {
            values[rows * buffer.width - 1] = f32::NAN;
        }
    }
}

impl Runner for Rounding {
    fn forward(&mut self, step: &Step) -> Result<()> {
        step.validate(&self.machine.program, &self.limits)?;
        if self.bug == Some(Bug::LosesTheDevice) {
            return Err(Error::new(ErrorKind::Device, "the device is lost"));
        }
        let mut step = step.clone();
        self.misread(&mut step);
        for op in self.machine.program.ops().to_vec() {
            self.run(op, &step);
        }
        let replayed = self.settings.graphs && step.tokens.len() == step.sequences.len();
        self.replays += u64::from(replayed && self.bug != Some(Bug::NeverReplays));
        self.step = step;
        Ok(())
    }

    fn mask(&mut self, masks: &Masks) -> Result<()> {
        let program = &self.machine.program;
        let _ = masks.validate(self.step.outputs.len(), program, &self.limits)?;
        if self.bug != Some(Bug::IgnoresMasks) {
            self.step = masks_as_biases(&self.step, masks, program.vocabulary().unwrap_or(1));
        }
        Ok(())
    }

    fn sample(&mut self) -> Result<()> {
        let mut results = vec![];
        if let Some(&Op::Sample { logits }) = self.machine.program.ops().last() {
            let width = self.machine.program.buffer(logits).width;
            results = self.machine.sampler.sample(&self.step, &self.machine.buffers[logits.index()], width);
        }
        if self.bug == Some(Bug::NanBecomesTokenZero) {
            results.iter_mut().for_each(|result| result.token = result.token.or(Some(0)));
        }
        self.results.push_back(results);
        Ok(())
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        *results = self.results.pop_front().expect("a step is in flight");
        Ok(())
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        self.forward(step)?;
        self.sample()?;
        self.wait(results)?;
        Ok(vec![Duration::from_micros(1); self.machine.program.ops().len()])
    }

    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.machine.buffers[buffer.index()] = values.to_vec();
        Ok(())
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        Ok(self.machine.buffers[buffer.index()][..rows * self.machine.program.buffer(buffer).width].to_vec())
    }

    fn form(&self) -> Form {
        self.settings.form
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let used =
            |op: &'static str| KernelUse { op, kernel: op.into(), form: self.settings.form, launches: 1 };
        let present = |op: &&str| self.machine.program.ops().iter().any(|other| other.name() == *op);
        ["Linear", "Attention"].into_iter().filter(present).map(used).collect()
    }

    fn graph_replays(&self) -> Option<u64> {
        Some(self.replays)
    }
}
