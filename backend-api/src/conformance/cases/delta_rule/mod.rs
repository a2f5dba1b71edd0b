//! `DeltaRule`. Kernels change between one new token and several, and take prompts in chunks of up to 64.

mod run;
mod setup;

use self::run::{forks, run};
use self::setup::{Setup, Sizes, Tokens};
use super::{Cases, List, Mode};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::schedule::{Plan, alone, decode};
use crate::ops::DeltaRule;
use crate::{Activation, DType, Form, Program, StateGroup};

const TOPIC: &str = "delta-rule";
/// The size of keys and of values at which every backend has a tuned form.
const TUNED_SIZE: usize = 128;

fn sizes_name([key_heads, value_heads, key_size, value_size]: Sizes) -> String {
    format!("{key_heads}k{value_heads}v{key_size}x{value_size}")
}

fn add_case(list: &mut List, scale: Scale, mode: Mode, name: &str, sizes: Sizes, setup: Setup) {
    let name = format!("{name}-{}-{}taps", sizes_name(sizes), setup.taps);
    list.add(scale, TOPIC, mode, &name, move |trial| run(trial, sizes, &setup));
}

const fn tuned(key_heads: usize, value_heads: usize) -> Sizes {
    [key_heads, value_heads, TUNED_SIZE, TUNED_SIZE]
}

impl Cases for DeltaRule {
    fn add(list: &mut List) {
        add_shapes(list);
        add_states(list);
        add_numerics(list);
        add_real_shapes(list);
    }

    fn form_due(&self, program: &Program) -> Option<Form> {
        let group = program.state()?;
        Some(if [group.key_size, group.value_size] == [TUNED_SIZE; 2] { Form::Tuned } else { Form::Plain })
    }

    fn add_self_test(&self, list: &mut List, program: &Program, invariant: bool) {
        let Some(&StateGroup { key_size, value_size, taps, .. }) = program.state() else { return };
        let mode = if invariant { Mode::Invariant } else { Mode::AsGiven };
        add_case(list, Tiny, mode, "brief", [1, 1, key_size, value_size], Setup { taps, ..Setup::brief() });
    }
}

fn add_shapes(list: &mut List) {
    use Mode::{AsGiven, Plain};
    let apart = || Setup { gates_apart: true, gate: Activation::Sigmoid, ..Setup::mixed() };
    add_case(list, Tiny, AsGiven, "brief", tuned(1, 1), Setup::brief());
    add_case(list, Tiny, AsGiven, "mixed", tuned(1, 2), Setup::mixed());
    add_case(list, Tiny, AsGiven, "gates-apart", tuned(1, 1), Setup { taps: 2, ..apart() });
    add_case(list, Tiny, AsGiven, "gates-apart", [2, 6, 16, 8], apart());
    for (taps, sizes) in [(1, [2, 2, 8, 24]), (2, [1, 3, 5, 3]), (3, [1, 1, 33, 17]), (4, [2, 4, 32, 32])] {
        add_case(list, Tiny, AsGiven, "mixed", sizes, Setup { taps, ..Setup::mixed() });
        add_case(list, Full, AsGiven, "mixed", tuned(2, 2), Setup { taps, ..Setup::mixed() });
    }
    add_case(list, Tiny, Plain, "short-steps", tuned(1, 1), Setup::short_steps());
    add_case(list, Tiny, Plain, "mixed", [2, 4, 16, 16], Setup::mixed());

    add_case(list, Full, AsGiven, "gates-apart", tuned(2, 6), apart());
    add_case(list, Full, Plain, "mixed", tuned(2, 4), Setup::mixed());
    for sizes in [[1, 2, 64, 64], [1, 1, 128, 64], [1, 1, 64, 128], [1, 2, 127, 127], [3, 3, 1, 1]] {
        add_case(list, Full, AsGiven, "mixed", sizes, Setup::mixed());
    }
    let edges = Setup::new(alone(0, [63, 1, 64, 65, 1, 127, 128, 129, 31, 32, 33, 15, 16, 17, 1]));
    add_case(list, Full, AsGiven, "chunk-edges", tuned(1, 2), edges);
}

fn add_states(list: &mut List) {
    use Mode::{AsGiven, Eager, Invariant, Plain};
    let layered = |setup| Setup { layers: 3, with_attention: true, moves: true, ..setup };
    add_case(list, Tiny, AsGiven, "short-steps", tuned(1, 1), Setup::short_steps());
    add_case(list, Tiny, AsGiven, "short-steps", [1, 2, 8, 8], Setup { moves: true, ..Setup::short_steps() });
    add_case(list, Tiny, AsGiven, "layers", [1, 2, 24, 16], layered(Setup::mixed()));
    add_case(
        list,
        Tiny,
        AsGiven,
        "layers",
        tuned(1, 1),
        Setup { layers: 2, ..layered(Setup::short_steps()) },
    );
    add_case(list, Tiny, AsGiven, "replayed", tuned(1, 1), Setup::replayed());
    add_case(list, Tiny, AsGiven, "replayed", [1, 2, 8, 8], Setup { moves: true, ..Setup::replayed() });
    add_case(list, Tiny, Invariant, "twins", tuned(1, 1), Setup::twins(70));
    add_case(list, Tiny, Invariant, "twins", [1, 2, 16, 8], Setup::twins(70));
    for (scale, mode, sizes) in [
        (Tiny, AsGiven, tuned(1, 1)),
        (Tiny, AsGiven, [1, 2, 8, 16]),
        (Full, AsGiven, tuned(2, 4)),
        (Full, Plain, tuned(1, 2)),
        (Full, Invariant, tuned(1, 2)),
    ] {
        list.add(scale, TOPIC, mode, &format!("forks-{}", sizes_name(sizes)), move |trial| {
            forks(trial, sizes)
        });
    }

    add_case(list, Full, AsGiven, "layers", tuned(1, 3), layered(Setup::mixed()));
    add_case(list, Full, AsGiven, "replayed", tuned(2, 4), Setup { moves: true, ..Setup::replayed() });
    add_case(list, Full, Eager, "replayed", tuned(1, 2), Setup::replayed());
    add_case(list, Full, Invariant, "twins", tuned(1, 2), Setup { moves: true, ..Setup::twins(300) });
}

fn add_numerics(list: &mut List) {
    use Mode::{AsGiven, Invariant};
    for (name, tokens) in [
        ("strong-decay", Tokens::StrongDecay),
        ("slow-decay", Tokens::SlowDecay),
        ("parallel-keys", Tokens::ParallelKeys),
        ("large-values", Tokens::LargeValues),
    ] {
        let setup = |setup| Setup { tokens, poisoned: false, ..setup };
        add_case(list, Tiny, AsGiven, name, tuned(1, 1), setup(Setup::new(alone(0, [70, 1, 1]))));
        add_case(list, Full, AsGiven, name, tuned(1, 2), setup(Setup::long(600, 257)));
        add_case(list, Full, AsGiven, name, [1, 2, 32, 48], setup(Setup::long(300, 170)));
        add_case(list, Full, Invariant, name, tuned(1, 1), setup(Setup::twins(140)));
    }
    // A state that passes through 16 bits between chunks stops taking in such small changes.
    if list.dtype == DType::F16 {
        let setup = || Setup { tokens: Tokens::SlowDecay, ..Setup::long(32_000, 2048) };
        add_case(list, Full, AsGiven, "slow-decay-32000", tuned(1, 1), setup());
        // GPUs then go a token at a time, as in decode.
        add_case(list, Card, Invariant, "slow-decay-32000", tuned(1, 1), setup());
    }
}

/// Qwen3.5's heads: those of 0.8B, of 35B-A3B and of 27B.
fn add_real_shapes(list: &mut List) {
    use Mode::{AsGiven, Invariant};
    for value_heads in [16, 32, 48] {
        add_case(list, Card, AsGiven, "long-600", tuned(16, value_heads), Setup::long(600, 512));
    }
    let mut crowd: Plan = vec![(0..48).map(|sequence| (sequence, 1 + sequence % 9)).collect()];
    crowd.extend([decode(0..48), decode(5..42)]);
    add_case(list, Card, AsGiven, "crowd", tuned(16, 32), Setup { moves: true, ..Setup::new(crowd) });
    add_case(list, Card, Invariant, "twins", tuned(16, 32), Setup::twins(200));
}
