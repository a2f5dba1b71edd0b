//! `DeltaRule`. A task takes one value head of one sequence through all its new tokens.
//!
//! Each token goes through the same arithmetic wherever it falls in a step, so a state's bits never depend on how
//! its sequence was cut. A decode is bound by the memory's bandwidth, and a prompt by arithmetic.

mod matrix;
mod plain;
mod tuned;

use everyarch_backend_api::ops::{DeltaRule, Recurrence};
use everyarch_backend_api::{Activation, Form, Program, Result, Sequence, StateGroup, Step};

use super::{Launch, Lower, Needs, Target};
use crate::block_pool::{StateLayout, StatePage};
use crate::executor::Device;
use crate::format::Format;
use crate::matmul::handover::Tiling;
use crate::memory::Disjoint;
use crate::simd::{LANES, Lanes, Simd};

fn group(program: &Program) -> &StateGroup {
    program.state().expect("a layer has a group")
}

impl Lower for DeltaRule {
    type State = ();

    fn needs(&self, Target { program, .. }: Target<'_>) -> Needs {
        let group = group(program);
        Needs {
            thread_scratch: tuned::scratch(StatePage::new(group)),
            kernel: Some(String::new()),
            can_write_tiles: group.value_size.is_multiple_of(LANES),
            ..Needs::default()
        }
    }

    fn run<S: Simd, F: Format>(
        &self,
        (): &mut (),
        device: &mut Device<S, F>,
        Launch { step, tiling, .. }: Launch<'_>,
    ) -> Result<()> {
        let Device { simd, settings, program, threads, weights, values, blocks, .. } = device;
        let (group, Recurrence { layer, convolution, log_rates, step_biases, norm, gate }) =
            (group(program), self.recurrence);
        let (layouts, pool) = blocks.states(layer);
        let (input, gates) = (values.get(self.input), values.get(self.gates));
        let out = &mut *values.get_mut(self.out);
        let layer = Layer {
            step,
            group,
            page: StatePage::new(group),
            layouts,
            pool,
            input: (&input, values.width(self.input)),
            gates: (&gates, values.width(self.gates)),
            convolution: weights.vector(convolution),
            log_rates: weights.vector(log_rates),
            step_biases: weights.vector(step_biases),
            gain: weights.vector(norm.gain),
            epsilon: norm.epsilon,
            gate,
            out: Disjoint::new(out),
            tiling,
        };
        let (s, form) = (*simd, settings.form);
        threads.run(step.sequences.len() * group.value_heads, |task, scratch| match form {
            Form::Tuned => tuned::advance(s, &layer, task, scratch),
            Form::Plain => plain::advance(&layer, task),
        })
    }
}

/// One layer in one step.
struct Layer<'a> {
    step: &'a Step,
    group: &'a StateGroup,
    page: StatePage,
    /// By value head.
    layouts: &'a [StateLayout],
    pool: Disjoint<'a, Lanes>,
    /// Rows, and their width.
    input: (&'a [f32], usize),
    gates: (&'a [f32], usize),
    convolution: &'a [f32],
    log_rates: &'a [f32],
    step_biases: &'a [f32],
    gain: &'a [f32],
    epsilon: f32,
    gate: Activation,
    out: Disjoint<'a, f32>,
    tiling: Option<Tiling>,
}

/// What a page holds before a step.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// Anything, for a state of zeros.
    Nothing,
    /// The state.
    Itself,
    /// Anything, for the state in this other page.
    Other(&'a [Lanes]),
}

impl Source<'_> {
    /// Makes `part`, which is a page's vectors from `first` on, hold the state.
    #[inline(always)]
    fn fill(self, first: usize, part: &mut [Lanes]) {
        match self {
            Self::Nothing => part.fill([0.0; LANES]),
            Self::Itself => {}
            Self::Other(page) => part.copy_from_slice(&page[first..][..part.len()]),
        }
    }
}

impl Layer<'_> {
    /// A task's sequence and value head.
    #[inline(always)]
    fn locate(&self, task: usize) -> (&Sequence, usize) {
        (&self.step.sequences[task / self.group.value_heads], task % self.group.value_heads)
    }

    /// Where in the pool one of a task's two table entries has its page.
    #[inline(always)]
    fn place(&self, task: usize, entry: usize) -> usize {
        self.layouts[task % self.group.value_heads].page(self.step, task / self.group.value_heads, entry)
    }

    /// The page in which a task leaves its state, and where that state is now.
    ///
    /// # Safety
    ///
    /// A task asks once.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    #[inline(always)]
    unsafe fn pages(&self, task: usize) -> (&mut [Lanes], Source<'_>) {
        let (from, to, len) = (self.place(task, 0), self.place(task, 1), self.page.len());
        let source = match self.locate(task).0.position {
            0 => Source::Nothing,
            _ if from == to => Source::Itself,
            // SAFETY: the blocks that a step writes are named by their own sequence alone.
            _ => Source::Other(unsafe { self.pool.shared(from, len) }),
        };
        // SAFETY: as above, and each head has a page of its own.
        (unsafe { self.pool.part(to, len) }, source)
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        &self.input.0[row * self.input.1..][..self.input.1]
    }

    /// The first channel and the size of a head's query, of its key and of its value.
    #[inline(always)]
    fn runs(&self, head: usize) -> [(usize, usize); 3] {
        let ([query, key, value], group) = (self.group.head_channels(head), self.group);
        [(query, group.key_size), (key, group.key_size), (value, group.value_size)]
    }

    #[inline(always)]
    fn z(&self, row: usize, head: usize) -> &[f32] {
        &self.row(row)[self.group.channels() + head * self.group.value_size..][..self.group.value_size]
    }

    /// What a token multiplies a head's matrix by, and the share of its error that it corrects.
    #[inline(always)]
    fn decay_and_rate(&self, row: usize, head: usize) -> [f32; 2] {
        let (end, heads) = ((row + 1) * self.gates.1, self.group.value_heads);
        let (b, a) = (self.gates.0[end - 2 * heads + head], self.gates.0[end - heads + head]);
        let step = a + self.step_biases[head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        [(-self.log_rates[head].exp() * softplus).exp(), (1.0 + (-b).exp()).recip()]
    }

    /// A head's part of a row of the result, when that is not in tiles.
    ///
    /// # Safety
    ///
    /// Only the task of that row and head asks, and once.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    #[inline(always)]
    unsafe fn out(&self, row: usize, head: usize) -> &mut [f32] {
        let size = self.group.value_size;
        // SAFETY: each head of each row has a place of its own.
        unsafe { self.out.part((row * self.group.value_heads + head) * size, size) }
    }
}
