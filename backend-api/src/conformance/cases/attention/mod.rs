//! `Attention`, behind the `RopeStoreKv` that fills its cache. Kernels change where new tokens times group size pass 16, split
//! contexts of 64 keys and more, and in the batch-invariant setting cut them every 512. A prompt's keys
//! are split from 256 on.

mod run;
pub(super) mod setup;
mod streams;

use self::run::{not_finite, run};
use self::setup::{Setup, Sizes, Twist};
use super::{Cases, List, Mode};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::schedule::{Plan, decode};
use crate::ops::Attention;
use crate::{Form, KvFormat, Program};

pub(super) fn add_case(list: &mut List, scale: Scale, mode: Mode, name: &str, heads: Sizes, setup: Setup) {
    let topic = if setup.format == KvFormat::Int8 { "attention-int8" } else { "attention" };
    let window = setup.window.map_or(String::new(), |keys| format!("window-{keys}-"));
    let normed = if setup.normed { "normed-" } else { "" };
    let name =
        format!("{window}{normed}{}{name}-{}q{}kv{}", setup.twist.name(), heads[0], heads[1], heads[2]);
    list.add(scale, topic, mode, &name, move |trial| run(trial, heads, &setup));
}

/// The head sizes at which every backend has a tuned form.
const TUNED_SIZES: [usize; 5] = [64, 96, 128, 256, 512];

impl Cases for Attention {
    fn add(list: &mut List) {
        add_causal(list);
        add_windows(list);
        add_int8(list);
        add_other_sizes(list);
        add_scores(list);
        for size in TUNED_SIZES {
            for setup in [Setup::split_prompt(), Setup::split_prompt().int8()] {
                add_case(list, Tiny, Mode::AsGiven, "split-prompt", [1, 1, size], setup);
            }
        }
        add_case(
            list,
            Tiny,
            Mode::AsGiven,
            "split-prompt",
            [3, 1, 64],
            Setup::split_prompt().with(Twist::CapAndSinks),
        );
    }

    fn form_due(&self, program: &Program) -> Option<Form> {
        let group = program.kv_group(self.kv);
        let is_tuned = TUNED_SIZES.contains(&group.key_size) && group.value_size == group.key_size;
        Some(if is_tuned { Form::Tuned } else { Form::Plain })
    }

    fn add_self_test(&self, list: &mut List, program: &Program, invariant: bool) {
        let group = program.kv_group(self.kv);
        let twist =
            if group.score_cap.is_some() || self.sinks.is_some() { Twist::CapAndSinks } else { Twist::None };
        let setup = Setup { window: group.window.map(|_| 90), format: group.format, twist, ..Setup::brief() };
        let mode = if invariant { Mode::Invariant } else { Mode::AsGiven };
        add_case(list, Tiny, mode, "brief", [2, 1, group.key_size], setup);
        if !invariant {
            let setup = Setup { format: group.format, twist, ..Setup::split_prompt() };
            add_case(list, Tiny, mode, "split-prompt", [1, 1, group.key_size], setup);
        }
    }
}

/// Heads of Phi-3 and of Gemma, whose kernels divide a head among warps.
fn add_other_sizes(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    for size in [96, 256, 512] {
        add_case(list, Tiny, AsGiven, "brief", [2, 1, size], Setup::brief().window(90));
        add_case(list, Tiny, AsGiven, "brief", [2, 1, size], Setup::brief().int8().window(90));
        add_case(list, Tiny, AsGiven, "mixed", [2, 2, size], Setup::mixed().int8());
        add_case(list, Tiny, Invariant, "past-20", [1, 1, size], Setup::twins(&[20]));

        for [heads, kv_heads] in [[8, 1], [7, 1], [20, 1]] {
            add_case(list, Full, AsGiven, "mixed", [heads, kv_heads, size], Setup::mixed());
        }
        add_case(list, Full, AsGiven, "steep", [2, 1, size], Setup { steep: true, ..Setup::long(150, 90) });
        add_case(list, Full, AsGiven, "long", [2, 1, size], Setup::long(400, 257).window(300));
        add_case(list, Full, AsGiven, "replayed-to-135", [2, 1, size], Setup::replayed(135));
        add_case(list, Full, Invariant, "past-552", [1, 1, size], Setup::twins(&[512, 552]).window(41));
        add_case(list, Full, Invariant, "past-64", [2, 1, size], Setup::twins(&[64]).int8());
        add_case(list, Full, Plain, "mixed", [2, 1, size], Setup::mixed());
    }
    // Enough queries and parts to be merged in two levels.
    add_case(list, Full, AsGiven, "long", [8, 1, 256], Setup::long(600, 257).with(Twist::CapAndSinks));
    add_case(list, Card, AsGiven, "long-4096", [32, 32, 96], Setup::long(4096, 2048));
    add_case(list, Card, AsGiven, "long-4096", [32, 16, 256], Setup::long(4096, 2048).window(1024));
    add_case(list, Card, AsGiven, "long-4096", [32, 4, 512], Setup::long(4096, 2048));
}

fn add_scores(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    use Twist::{CapAndSinks, SmallValues};
    add_case(list, Tiny, AsGiven, "mixed", [4, 2, 64], Setup::mixed().with(CapAndSinks).window(20));
    add_case(list, Tiny, AsGiven, "long", [2, 1, 64], Setup::long(150, 90).with(CapAndSinks));
    add_case(list, Tiny, Plain, "mixed", [2, 1, 64], Setup::mixed().with(CapAndSinks));
    add_case(list, Tiny, AsGiven, "mixed", [4, 2, 96], Setup::mixed().with(SmallValues));

    add_case(list, Full, Invariant, "past-552", [2, 1, 64], Setup::twins(&[512, 552]).with(CapAndSinks));
    add_case(list, Full, AsGiven, "mixed", [4, 2, 256], Setup::mixed().with(CapAndSinks).int8());
    add_case(list, Full, AsGiven, "mixed", [2, 1, 192], Setup::mixed().with(SmallValues).int8().normed());
}

fn add_causal(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    let steep = || Setup { steep: true, ..Setup::long(150, 90) };
    let layered = || Setup { layers: 3, ..Setup::mixed() };

    for size in [64, 128] {
        add_case(list, Tiny, AsGiven, "brief", [2, 1, size], Setup::brief());
    }
    for heads in [[2, 2, 128], [6, 2, 64], [4, 1, 128], [8, 1, 64], [2, 1, 80], [2, 1, 40]] {
        add_case(list, Tiny, AsGiven, "mixed", heads, Setup::mixed());
    }
    add_case(list, Full, AsGiven, "mixed", [6, 2, 128], Setup::mixed());
    add_case(list, Tiny, AsGiven, "layers", [2, 1, 64], layered());
    add_case(list, Tiny, AsGiven, "steep", [1, 1, 64], steep());
    add_case(list, Tiny, AsGiven, "long", [3, 1, 64], Setup::long(300, 170));
    add_case(list, Tiny, AsGiven, "replayed-to-135", [2, 1, 64], Setup::replayed(135));
    add_case(list, Tiny, Plain, "mixed", [4, 2, 64], Setup::mixed());
    add_case(list, Tiny, Invariant, "past-64", [3, 1, 128], Setup::twins(&[64]));
    add_case(list, Tiny, Invariant, "past-1024", [1, 1, 64], Setup::twins(&[512, 1024]));

    for size in [64, 128] {
        for [heads, kv_heads] in [[3, 3], [8, 2], [7, 1], [16, 2], [16, 1], [20, 1]] {
            add_case(list, Full, AsGiven, "mixed", [heads, kv_heads, size], Setup::mixed());
        }
        add_case(list, Full, AsGiven, "layers", [4, 2, size], layered());
        add_case(list, Full, AsGiven, "steep", [4, 1, size], steep());
        add_case(list, Full, AsGiven, "long", [4, 2, size], Setup::long(700, 257));
        add_case(list, Full, AsGiven, "replayed-to-530", [2, 1, size], Setup::replayed(530));
        add_case(list, Full, Plain, "steep", [2, 1, size], steep());
        add_case(list, Full, Invariant, "past-1024", [3, 1, size], Setup::twins(&[512, 1024]));
    }
    for size in [2, 32, 96, 256] {
        add_case(list, Full, AsGiven, "mixed", [4, 2, size], Setup::mixed());
    }
    add_case(list, Full, Invariant, "past-64", [2, 1, 80], Setup::twins(&[64]));

    let mut crowd: Plan = (0..48).map(|sequence| vec![(sequence, 1 + 13 * sequence)]).collect();
    crowd.extend([decode(0..48), decode(5..42)]);
    add_case(list, Card, AsGiven, "crowd", [32, 8, 128], Setup { budget: 8_000_000, ..Setup::new(crowd) });
    for heads in [[32, 32, 128], [64, 8, 128], [15, 5, 64]] {
        add_case(list, Card, AsGiven, "long-4096", heads, Setup::long(4096, 2048));
    }
    add_case(list, Card, AsGiven, "replayed-to-4096", [4, 1, 128], Setup::replayed(4096));
    add_case(list, Card, Invariant, "past-4096", [16, 4, 128], Setup::twins(&[512, 2048, 4096]));
}

fn add_windows(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    for (window, heads) in [(1, [2, 1, 64]), (5, [6, 2, 64]), (33, [1, 1, 128])] {
        add_case(list, Tiny, AsGiven, "mixed", heads, Setup::mixed().window(window));
    }
    add_case(list, Tiny, Plain, "mixed", [2, 1, 64], Setup::mixed().window(7));
    add_case(list, Tiny, AsGiven, "long", [1, 1, 64], Setup::long(300, 170).window(100));
    add_case(list, Tiny, AsGiven, "replayed-to-105", [2, 1, 64], Setup::replayed(105).window(70));
    // The window's start, and then its end, cross from one segment to the next.
    add_case(list, Tiny, Invariant, "past-552", [1, 1, 64], Setup::twins(&[512, 552]).window(41));

    for size in [64, 128] {
        for window in [1, 2, 16, 17, 32, 64, 1 << 40] {
            add_case(list, Full, AsGiven, "mixed", [6, 2, size], Setup::mixed().window(window));
        }
        add_case(list, Full, AsGiven, "mixed", [20, 1, size], Setup::mixed().window(9));
        add_case(
            list,
            Full,
            AsGiven,
            "steep",
            [2, 1, size],
            Setup { steep: true, ..Setup::long(150, 90).window(40) },
        );
        add_case(list, Full, AsGiven, "long", [4, 2, size], Setup::long(900, 257).window(600));
        add_case(list, Full, AsGiven, "replayed-to-530", [2, 1, size], Setup::replayed(530).window(300));
        add_case(
            list,
            Full,
            Invariant,
            "past-1112",
            [3, 1, size],
            Setup::twins(&[600, 1024, 1112]).window(600),
        );
    }
    add_case(list, Full, Invariant, "past-64", [2, 1, 80], Setup::twins(&[64]).window(20));
    add_case(list, Card, AsGiven, "long-6000", [32, 8, 128], Setup::long(6000, 2048).window(4096));
}

fn add_int8(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    for size in [64, 128] {
        add_case(list, Tiny, AsGiven, "brief", [2, 1, size], Setup::brief().int8());
        add_case(list, Tiny, Invariant, "past-64", [2, 1, size], Setup::twins(&[64]).int8());
    }
    for heads in [[6, 2, 64], [2, 2, 128], [2, 1, 80], [4, 2, 22]] {
        add_case(list, Tiny, AsGiven, "mixed", heads, Setup::mixed().int8());
    }
    add_case(list, Tiny, Plain, "mixed", [2, 1, 64], Setup::mixed().int8().window(20));
    add_case(list, Tiny, AsGiven, "mixed", [2, 1, 128], Setup::mixed().int8().normed());
    add_case(list, Tiny, AsGiven, "replayed-to-70", [2, 1, 64], Setup::replayed(70).int8().window(66));
    for (mode, size) in [(AsGiven, 64), (Plain, 22)] {
        list.add(Tiny, "attention-int8", mode, &format!("not-finite-{size}"), move |trial| {
            not_finite(trial, size)
        });
    }

    for size in [64, 128] {
        for [heads, kv_heads] in [[3, 3], [8, 2], [7, 1], [20, 1]] {
            add_case(list, Full, AsGiven, "mixed", [heads, kv_heads, size], Setup::mixed().int8());
        }
        add_case(list, Full, AsGiven, "layers", [4, 2, size], Setup { layers: 3, ..Setup::mixed().int8() });
        add_case(list, Full, AsGiven, "long", [4, 2, size], Setup::long(700, 257).int8());
        add_case(
            list,
            Full,
            AsGiven,
            "long",
            [4, 2, size],
            Setup::long(700, 257).int8().normed().window(300),
        );
        add_case(list, Full, AsGiven, "replayed-to-530", [2, 1, size], Setup::replayed(530).int8());
        add_case(
            list,
            Full,
            Invariant,
            "past-1024",
            [3, 1, size],
            Setup::twins(&[512, 1024]).int8().window(700),
        );
    }
    for size in [32, 96, 256] {
        add_case(list, Full, AsGiven, "mixed", [4, 2, size], Setup::mixed().int8());
    }
    for heads in [[32, 32, 128], [15, 5, 64]] {
        add_case(list, Card, AsGiven, "long-4096", heads, Setup::long(4096, 2048).int8());
    }
}
