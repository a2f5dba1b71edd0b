//! One case's time on a device: it runs the steps, compares values, and watches which kernels ran.

use super::data::Synthetic;
use super::schedule::{limits_for, one_sequence};
use super::tolerance::{Tolerance, share, typical};
use super::{Outcome, cases};
use crate::reference::Machine;
use crate::{
    Backend, DType, Error, Form, KernelUse, Limits, Masks, Probe, Program, Rows, Runner, Sampled, Settings,
    Shard, Step, StepResult, Value, Weights,
};

impl Outcome {
    /// Says where a mismatch was.
    pub(super) fn within(self, place: &str) -> Self {
        match self {
            Self::Mismatch(difference) => Self::Mismatch(format!("{place}: {difference}")),
            other => other,
        }
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// An error is how a case ended early.
pub(super) type Check<T = ()> = Result<T, Outcome>;

pub(super) fn require(holds: bool, difference: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(Outcome::Mismatch(difference())) }
}

/// Some or all elements of a row-major matrix, as (index, value).
pub(super) type Elements = Vec<(usize, f32)>;

pub(super) fn every(values: impl IntoIterator<Item = f32>) -> Elements {
    values.into_iter().enumerate().collect()
}

pub(super) struct Trial<'a> {
    pub(super) backend: &'a dyn Backend,
    pub(super) dtype: DType,
    pub(super) settings: Settings,
    loaded: Option<Loaded>,
    worst: f32,
    kernels: Vec<KernelUse>,
    collectives: Option<String>,
}

struct Loaded {
    runner: Runner,
    had_outputs: bool,
}

impl<'a> Trial<'a> {
    pub(super) fn conduct(
        backend: &'a dyn Backend,
        dtype: DType,
        settings: Settings,
        body: impl Fn(&mut Self) -> Check,
    ) -> Outcome {
        if !backend.info().dtypes.contains(&dtype) {
            return Outcome::Unsupported(format!("the device has no {dtype}"));
        }
        let mut trial =
            Self { backend, dtype, settings, loaded: None, worst: 0.0, kernels: vec![], collectives: None };
        match body(&mut trial).and_then(|()| trial.unload()) {
            Ok(()) => {
                Outcome::Passed { error: trial.worst, kernels: trial.kernels, collectives: trial.collectives }
            }
            Err(Outcome::Mismatch(difference)) => {
                let ran = trial.loaded.map(|loaded| loaded.runner.kernels()).unwrap_or_default();
                let names: Vec<_> = ran.into_iter().map(|used| used.kernel).collect();
                let ran = if names.is_empty() { String::new() } else { format!(" [{}]", names.join(", ")) };
                Outcome::Mismatch(difference + &ran)
            }
            Err(outcome) => outcome,
        }
    }

    /// Prepares a program, in place of the one before.
    pub(super) fn load(&mut self, program: &Program, weights: Weights<'_>, limits: &Limits) -> Check {
        self.load_shards(&[Shard { program, weights }], limits)
    }

    /// Prepares a program for each rank.
    pub(super) fn load_ranks(&mut self, ranks: &[(Program, Synthetic)], limits: &Limits) -> Check {
        let shards =
            ranks.iter().map(|(program, weights)| Shard { program, weights: Weights::Stored(weights) });
        self.load_shards(&shards.collect::<Vec<_>>(), limits)
    }

    fn load_shards(&mut self, shards: &[Shard<'_>], limits: &Limits) -> Check {
        self.unload()?;
        let free = self.backend.memory()?.free;
        for Shard { program, .. } in shards {
            let footprint = self.backend.footprint(program, limits, self.settings)?;
            let needed = footprint.weights + footprint.scratch + footprint.block * limits.blocks;
            if needed > free {
                return Err(Outcome::Skipped(format!("it needs {needed}, and the device has {free} free")));
            }
        }
        let runner = self.backend.prepare_shards(shards, limits, self.settings)?;
        self.collectives = runner.collectives();
        self.loaded = Some(Loaded { runner, had_outputs: false });
        Ok(())
    }

    /// Ends the loaded program, whose ops that have two forms must have run in the one asked for.
    fn unload(&mut self) -> Check {
        let Some(Loaded { runner, had_outputs }) = self.loaded.take() else { return Ok(()) };
        let (program, kernels, asked) = (runner.program(), runner.kernels(), self.settings.form);
        let ran =
            program.ops().iter().filter(|op| had_outputs || program.shape(op.result()).rows == Rows::Tokens);
        let due: Vec<_> = ran.filter_map(|op| Some((op.kind(), cases::of(op).form_due(program)?))).collect();
        for &(name, _) in &due {
            let may_be_plain = due.contains(&(name, Form::Plain));
            require(kernels.iter().any(|used| used.op == name), || {
                format!("no kernel is reported for {name}")
            })?;
            for KernelUse { kernel, form, .. } in kernels.iter().filter(|used| used.op == name) {
                require(*form == asked || (may_be_plain && *form == Form::Plain), || {
                    format!("{name} was asked for in its {asked:?} form, but the {form:?} {kernel} ran")
                })?;
            }
        }
        let ran = if kernels.iter().any(|used| used.form == Form::Plain) { Form::Plain } else { Form::Tuned };
        require(kernels.is_empty() || runner.form() == ran, || {
            format!("the runner calls itself {:?}, but its kernels are {ran:?}", runner.form())
        })?;
        self.kernels.extend(kernels);
        Ok(())
    }

    fn loaded(&mut self) -> &mut Loaded {
        self.loaded.as_mut().expect("a case loads its program first")
    }

    pub(super) fn runner(&mut self) -> &mut Runner {
        &mut self.loaded().runner
    }

    pub(super) fn write(&mut self, value: Value, values: &[f32]) -> Check {
        Ok(Probe(self.runner()).write(value, values)?)
    }

    pub(super) fn read(&mut self, value: Value, rows: usize) -> Check<Vec<f32>> {
        let width = self.runner().program().shape(value).width;
        let values = Probe(self.runner()).read(value, rows)?;
        require(values.len() == rows * width, || {
            format!("{} values are not {rows} x {width}", values.len())
        })?;
        Ok(values)
    }

    /// Puts a step in flight.
    pub(super) fn start(&mut self, step: &Step) -> Check {
        self.forward(step)?;
        self.sample(&Masks::default())
    }

    pub(super) fn forward(&mut self, step: &Step) -> Check {
        self.loaded().had_outputs |= !step.outputs.is_empty();
        Ok(self.runner().forward(step)?)
    }

    /// Queues the draws of the step last given to [`Self::forward`].
    pub(super) fn sample(&mut self, masks: &Masks) -> Check {
        Ok(self.runner().sample(masks)?)
    }

    /// Waits for `step`, the oldest in flight.
    pub(super) fn finish(&mut self, step: &Step) -> Check<Vec<Sampled>> {
        Ok(self.collect(step)?.samples)
    }

    /// The same, with all that the step gave.
    pub(super) fn collect(&mut self, step: &Step) -> Check<StepResult> {
        // Not empty, since `wait` must replace what it finds.
        let mut result = StepResult { samples: vec![Sampled::default()], ..StepResult::default() };
        self.runner().wait(&mut result)?;
        let (got, wanted) =
            (result.samples.len(), self.runner().program().logits().map_or(0, |_| step.outputs.len()));
        require(got == wanted, || format!("{got} results for {wanted} outputs"))?;
        Ok(result)
    }

    pub(super) fn run(&mut self, step: &Step) -> Check<Vec<Sampled>> {
        self.start(step)?;
        self.finish(step)
    }

    /// Where the backend has graphs, that many decode steps must have replayed one, unless they are off.
    pub(super) fn expect_replays(&mut self, decodes: usize) -> Check {
        let Some(replays) = self.runner().graph_replays() else { return Ok(()) };
        if !self.settings.graphs {
            return require(replays == 0, || format!("graphs are off, but {replays} were replayed"));
        }
        // A backend may run a batch size eagerly once, as it captures it.
        require(replays + 1 >= decodes as u64, || format!("{decodes} decodes replayed {replays} graphs"))
    }

    /// Runs one step of `rows` through a program with no cache, on the device and with the reference ops, and
    /// compares some of its values.
    pub(super) fn compare(
        &mut self,
        program: &Program,
        rows: usize,
        inputs: &[(Value, Vec<f32>)],
        results: &[(&str, Value, Tolerance)],
    ) -> Check {
        let (weights, step) = (Synthetic::new(program), one_sequence(&vec![0; rows]));
        self.load(program, Weights::Stored(&weights), &limits_for(rows))?;
        let mut reference = Machine::new(program, &weights)?;
        for (input, values) in inputs {
            self.write(*input, values)?;
            reference.set(*input, values.clone());
        }
        self.run(&step)?;
        program.ops().iter().for_each(|op| op.definition().reference(&mut reference, &step));
        for &(what, value, tolerance) in results {
            self.expect(what, value, rows, &every(reference.get(value).iter().copied()), tolerance)?;
        }
        Ok(())
    }

    /// Records an error that passed.
    pub(super) fn note(&mut self, share: f32) {
        self.worst = self.worst.max(share);
    }

    /// Reads a value's first rows, which must all be finite and hold `wanted`.
    pub(super) fn expect(
        &mut self,
        what: &str,
        value: Value,
        rows: usize,
        wanted: &Elements,
        tolerance: Tolerance,
    ) -> Check<Vec<f32>> {
        let width = self.runner().program().shape(value).width;
        let got = self.read(value, rows)?;
        require(rows == 0 || !wanted.is_empty(), || format!("{what}: the case compares nothing"))?;
        self.expect_among(what, &got, width, wanted, tolerance)?;
        match got.iter().position(|value| !value.is_finite()) {
            Some(index) => Err(Outcome::Mismatch(format!("{} is {}", place(what, width, index), got[index]))),
            None => Ok(got),
        }
    }

    /// Rows of `width` that were read must hold `wanted`.
    pub(super) fn expect_among(
        &mut self,
        what: &str,
        got: &[f32],
        width: usize,
        wanted: &Elements,
        tolerance: Tolerance,
    ) -> Check {
        let typical = typical(wanted.iter().map(|element| element.1));
        let (mut first_wrong, mut wrong) = (None, 0);
        for &(index, value) in wanted {
            let allowed = tolerance.allowed(value, typical);
            let error = share(got[index], value, allowed);
            self.note(error);
            if error > 1.0 {
                first_wrong.get_or_insert((index, value, allowed));
                wrong += 1;
            }
        }
        if let Some((index, value, allowed)) = first_wrong {
            let (place, got, compared) = (place(what, width, index), got[index], wanted.len());
            return Err(Outcome::Mismatch(format!(
                "{place} is {got}, not {value} within {allowed:.1e} ({wrong} of {compared} are wrong)"
            )));
        }
        Ok(())
    }
}

fn place(what: &str, width: usize, index: usize) -> String {
    format!("{what}: row {}, column {}", index / width, index % width)
}

/// The values alone.
pub(super) fn values(elements: &Elements) -> Vec<f32> {
    elements.iter().map(|element| element.1).collect()
}

/// Two runs of the same rows must agree in every bit.
pub(super) fn same_bits(what: &str, width: usize, first: &[f32], second: &[f32]) -> Check {
    assert_eq!(first.len(), second.len(), "{what}");
    let Some(index) = first.iter().zip(second).position(|(a, b)| a.to_bits() != b.to_bits()) else {
        return Ok(());
    };
    let (row, column, a, b) = (index / width, index % width, first[index], second[index]);
    Err(Outcome::Mismatch(format!("{what}: the bits of row {row}, column {column} differ: {a:e} and {b:e}")))
}
