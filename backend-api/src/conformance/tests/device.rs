//! A backend made of the reference, which rounds as a device does and can be given one fault.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use super::bug::Bug;
use crate::blocks::{BlockRows, Codes, Factors};
use crate::conformance::data::Random;
use crate::conformance::sampler::{Sampler, masks_as_biases, without_held};
use crate::ops::Access;
use crate::reference::Machine;
use crate::{
    Backend, BufferId, Buffers, Bytes, Capabilities, DType, DeviceInfo, Encoding, Error, ErrorKind, Executor,
    Footprint, Form, KernelUse, Limits, Masks, Memory, Op, OpKind, Peaks, Precision, Program, QuantisedRows,
    Result, Sampled, Settings, Shard, Step, WeightId, WeightKind, WeightReader, Weights, Work, join_ranks,
};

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
            info: DeviceInfo {
                backend: "test",
                name: "reference".into(),
                detail: String::new(),
                dtypes,
                capabilities: Capabilities::NATIVE_GPU,
            },
            ranks: 1,
            free: Bytes(1 << 30),
            spares_plain: false,
            bug,
        }
    }

    fn executor(
        &self,
        shard: &Shard<'_>,
        limits: &Limits,
        mut settings: Settings,
        exchange: &Arc<Exchange>,
    ) -> Result<Box<dyn Executor>> {
        let bug = self.bug.filter(|_| settings.form == Form::Tuned || !self.spares_plain);
        let mut program = shard.program.clone();
        bug.inspect(|bug| bug.misread_program(&mut program));
        let machine = match shard.weights {
            Weights::Stored(reader) => Machine::new(&program, &Unpacking(reader, &program, bug))?,
            Weights::Random => Machine::new(&program, &RandomWeights(&program))?,
        };
        if bug == Some(Bug::FallsBackToPlain) {
            settings.form = Form::Plain;
        }
        Ok(Box::new(Rounding {
            machine,
            buffers: vec![vec![]; program.buffers().len()],
            sampler: Sampler::new(limits.sequences),
            kept: vec![vec![]; limits.sequences],
            settings,
            bug,
            exchange: exchange.clone(),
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

    fn read_blocks(&self, id: WeightId, rows: Range<usize>, mut out: BlockRows<'_>) -> Result<()> {
        let (weight, count) = (self.1.weight(id), rows.len());
        let Some(Encoding::Blocks(format)) = weight.encoding() else {
            unreachable!("{weight:?} has no blocks")
        };
        self.0.read_blocks(id, rows, out.slice(format, weight.columns, 0..count))?;
        let flush =
            |bytes: &mut [u8]| bytes.iter_mut().filter(|byte| **byte & 0x78 == 0).for_each(|byte| *byte = 0);
        match self.2 {
            Some(Bug::FlushesSubnormalCodes) if format.codes == Codes::E4m3 => flush(out.codes),
            Some(Bug::FlushesSubnormalCodes) if format.factors == Some(Factors::E4m3) => flush(out.factors),
            Some(Bug::KeepsScalesInF16) => {
                out.scales.iter_mut().for_each(|scale| *scale = DType::F16.round(*scale))
            }
            Some(Bug::DropsTheFactorsSign) => out.factors.iter_mut().for_each(|factor| *factor &= 0x7f),
            Some(Bug::LastGroupTakesTheFirstsScale) => {
                let blocks = format.blocks(weight.columns);
                out.minimum_scales.chunks_mut(blocks).for_each(|row| row[blocks - 1] = row[0]);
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
            WeightKind::Matrix(Encoding::Dense | Encoding::W8A8) => {
                self.0.dtype().round(random.value() / (weight.columns as f32).sqrt())
            }
            WeightKind::Matrix(Encoding::Integer(_) | Encoding::Blocks(_)) => {
                unreachable!("codes are read apart")
            }
            WeightKind::Gain => 1.0,
            WeightKind::Bias => 0.0,
        };
        dtype.encode(&(0..rows.len() * weight.columns).map(value).collect::<Vec<_>>(), out);
        Ok(())
    }

    fn read_quantised(&self, id: WeightId, rows: Range<usize>, out: QuantisedRows<'_>) -> Result<()> {
        let (weight, mut random) = (self.0.weight(id), Random::new(id.index(), rows.start));
        let Some(Encoding::Integer(packing)) = weight.encoding() else {
            unreachable!("{weight:?} has no codes")
        };
        let zero = 1 << (packing.bits - 1);
        out.codes.fill_with(|| random.below(1 << packing.bits) as u8);
        out.zeros.fill(zero);
        out.scales.fill((3.0 / weight.columns as f32).sqrt() / f32::from(zero));
        Ok(())
    }

    fn read_blocks(&self, id: WeightId, rows: Range<usize>, out: BlockRows<'_>) -> Result<()> {
        Weights::Random.read_blocks(id, self.0.weight(id), rows, out)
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

    fn footprint(&self, _: &Program, _: &Limits, _: Settings) -> Result<Footprint> {
        Ok(Footprint { weights: Bytes(0), scratch: Bytes(1000), block: Bytes(0) })
    }

    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>> {
        let count = shards.len();
        let exchange =
            Arc::new(Exchange { places: Mutex::new(vec![vec![]; count]), barrier: Barrier::new(count) });
        let executors = shards.iter().map(|shard| self.executor(shard, limits, settings, &exchange));
        let mut executors = executors.collect::<Result<Vec<_>>>()?;
        if count == 1 { Ok(executors.remove(0)) } else { join_ranks(executors, || {}) }
    }
}

struct Rounding {
    machine: Machine,
    /// Values pass through these, so that they share memory as on a device.
    buffers: Vec<Vec<f32>>,
    sampler: Sampler,
    /// Each slot's held logits.
    kept: Vec<Vec<f32>>,
    settings: Settings,
    bug: Option<Bug>,
    exchange: Arc<Exchange>,
    /// The one that awaits `sample`.
    step: Step,
    results: VecDeque<Vec<Sampled>>,
    replays: u64,
}

impl Rounding {
    /// Every rank's contribution as it arrives here, if `op` is a collective.
    fn contributions(&self, op: Op, step: &Step) -> Vec<Vec<f32>> {
        let Some(own) = op.definition().contribution().map(|value| self.machine.get(value).to_vec()) else {
            return vec![];
        };
        let (dtype, rank) = (self.machine.program.dtype(), self.machine.program.rank().index);
        let mut all = self.exchange.swap(rank, own);
        let is_sum = matches!(op, Op::AllReduce(_));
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

    fn run(&mut self, op: Op, step: &Step) {
        let mut step = step.clone();
        self.bug.filter(|_| op.kind() == OpKind::Attention).inspect(|bug| bug.misread_tables(&mut step));
        self.bug.filter(|_| op.kind() == OpKind::DeltaRule).inspect(|bug| bug.misread_states(&mut step));
        for (value, _) in op.operands().into_iter().filter(|operand| operand.1 != Access::Write) {
            let shape = self.machine.program.shape(value);
            let count = Work::of(&step, None).rows(shape.rows) as usize * shape.width;
            let mut values = self.buffers[self.machine.program.buffer(value).index()][..count].to_vec();
            if self.bug == Some(Bug::CacheTurnsNanToZero) && op.kind() == OpKind::RopeStoreKv {
                values.iter_mut().filter(|value| value.is_nan()).for_each(|value| *value = 0.0);
            }
            if let (Some(bug), Op::Experts(op)) = (self.bug, op)
                && value == op.scores
            {
                let count = op.mixture.routed.count(&self.machine.program);
                values.chunks_mut(shape.width).for_each(|row| bug.misread_scores(row, count));
            }
            self.machine.set(value, values);
        }
        self.machine.contributions = self.contributions(op, &step);
        op.definition().reference(&mut self.machine, &step);
        for (value, _) in op.operands().into_iter().filter(|operand| operand.1 != Access::Read) {
            self.buffers[self.machine.program.buffer(value).index()] = self.machine.get(value).to_vec();
        }
        let program = &self.machine.program;
        let (dtype, buffer) = (program.dtype(), program.shape(op.result()));
        let bug = self.bug.filter(|_| op.kind() == OpKind::Linear);
        let values = &mut self.buffers[program.buffer(op.result()).index()];
        let rows = values.len() / buffer.width;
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

impl Executor for Rounding {
    fn forward(&mut self, step: &Step) -> Result<()> {
        if self.bug == Some(Bug::LosesTheDevice) {
            return Err(Error::new(ErrorKind::Device, "the device is lost"));
        }
        let mut step = step.clone();
        self.bug.inspect(|bug| bug.misread_step(&mut step));
        step.tokens = self.sampler.tokens(&step);
        match self.machine.program.logits().filter(|_| step.is_redraw()) {
            Some(logits) => {
                let rows = step.outputs.iter().flat_map(|output| &self.kept[output.slot.0 as usize]);
                self.buffers[self.machine.program.buffer(logits).index()] = rows.copied().collect();
            }
            None => self.machine.program.ops().to_vec().into_iter().for_each(|op| self.run(op, &step)),
        }
        let replayed = self.settings.graphs && step.tokens.len() == step.sequences.len();
        self.replays += u64::from(replayed && self.bug != Some(Bug::NeverReplays));
        self.step = step;
        Ok(())
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        let (program, mut results) = (&self.machine.program, vec![]);
        if let Some((logits, width)) = program.logits().zip(program.vocabulary()) {
            let logits = &self.buffers[program.buffer(logits).index()];
            let mut step = match self.bug {
                Some(Bug::IgnoresMasks) => self.step.clone(),
                _ => masks_as_biases(&self.step, masks, width),
            };
            for (order, &held) in masks.held.iter().enumerate() {
                let row = if self.bug == Some(Bug::KeepsLogitsByRow) { order } else { held };
                self.kept[step.outputs[held].slot.0 as usize] = logits[row * width..][..width].to_vec();
            }
            if self.bug == Some(Bug::HeldDrawsAreCounted) {
                results = without_held(&self.sampler.sample(&step, logits, width), 1, masks);
            } else {
                step.outputs = without_held(&step.outputs, 1, masks);
                results = self.sampler.sample(&step, &without_held(logits, width, masks), width);
            }
            masks.held.iter().for_each(|&held| results.insert(held, Sampled::default()));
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
        self.sample(&Masks::default())?;
        self.wait(results)?;
        Ok(vec![Duration::from_micros(1); self.machine.program.ops().len()])
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        self.settings.form
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let used =
            |op: OpKind| KernelUse { op, kernel: op.to_string(), form: self.settings.form, launches: 1 };
        let present = |op: &OpKind| self.machine.program.ops().iter().any(|other| other.kind() == *op);
        [OpKind::Linear, OpKind::Experts, OpKind::Attention, OpKind::DeltaRule]
            .into_iter()
            .filter(present)
            .map(used)
            .collect()
    }

    fn graph_replays(&self) -> Option<u64> {
        Some(self.replays)
    }
}

impl Buffers for Rounding {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.buffers[buffer.index()] = values.to_vec();
        Ok(())
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        Ok(self.buffers[buffer.index()][..rows * self.machine.program.buffers()[buffer.index()].width]
            .to_vec())
    }
}
