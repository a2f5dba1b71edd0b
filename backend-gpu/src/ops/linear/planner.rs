//! Picks the kernel and the split of K for a product: by rule, unless the card has timed the alternatives.

use std::collections::HashMap;

use everyarch_backend_api::{DType, Form, OpKind, Result, Settings};

use super::LinearWork;
use super::choice::{Choice, MAX_SPLITS, Variant};
use super::product::Product;
use super::waves::{Cuts, LEAST_PART_STEPS};
use super::wgmma::Wgmma;
use crate::Card;
use crate::abi::{FLEXIBLE_ROWS, stride_of};
use crate::device::{Kernel, Modules};
use crate::lowering::Lowering;
use crate::weights::MatrixFormat;

/// A timed winner serves other sizes of step while it issues at most this much more work, against the rule's, than it
/// did when it won.
const MOST_DRIFT: f64 = 1.05;
/// Up to this many rows, reading the weights is all that counts, and a library is not asked.
pub(crate) const FEW_ROWS: usize = 32;

/// How to launch a product.
#[derive(Clone, Copy, Debug)]
pub(super) struct LinearPlan {
    pub(super) kernel: Kernel,
    pub(super) column_tiles: usize,
    pub(super) cuts: Cuts,
    /// `None` for the plain kernel.
    variant: Option<Variant>,
    /// The most rows for one launch, so that their partial sums fit the workspace.
    pub(super) launch_rows: usize,
}

impl LinearPlan {
    /// How many tiles cover the `rows` of one launch, and their height.
    pub(super) fn row_tiles(&self, rows: usize) -> (usize, usize) {
        let (tiles, full) = (rows.div_ceil(self.kernel.rows()), self.kernel.rows());
        let is_flexible = self.variant == Some(Variant::Medium);
        let least = if is_flexible { full - FLEXIBLE_ROWS as usize } else { full };
        (tiles, rows.div_ceil(tiles).next_multiple_of(16).clamp(least, full))
    }

    pub(super) fn grid(&self, row_tiles: usize) -> [usize; 3] {
        match self.variant.is_some_and(Variant::is_tiled) {
            true => [self.cuts.blocks(row_tiles * self.column_tiles), 1, 1],
            false => [row_tiles, self.column_tiles, self.cuts.splits],
        }
    }
}

/// The kernels for one layout of weights.
struct Kernels {
    /// By [`Variant`]. Weights in blocks lack the last.
    tuned: Vec<Kernel>,
    plain: Kernel,
}

impl Kernels {
    fn new(modules: &Modules, dtype: DType, MatrixFormat { suffix, .. }: MatrixFormat) -> Result<Self> {
        let get = |variant: &str, form| {
            Ok(modules.get(&format!("linear_{variant}{suffix}"), dtype)?.serving(OpKind::Linear, form))
        };
        let has_huge = modules.find(&format!("linear_{}{suffix}", Variant::Huge.name()), dtype)?.is_some();
        let variants = Variant::ALL.into_iter().filter(|&variant| variant != Variant::Huge || has_huge);
        let tuned = variants.map(|variant| get(variant.name(), Form::Tuned)).collect::<Result<_>>()?;
        Ok(Self { tuned, plain: get("plain", Form::Plain)? })
    }
}

pub(super) struct LinearPlanner {
    /// For each format that the program has. The dense one is first, and sizes the workspace.
    kernels: Vec<(MatrixFormat, Kernels)>,
    pub(super) is_plain: bool,
    multiprocessors: usize,
    pub(super) invariant: bool,
    /// What the user asked for, wherever it can serve.
    pub(super) forced: Option<Choice>,
    /// Whether a library's session is open.
    pub(super) has_library: bool,
    /// Hopper's own kernels, if they have passed their self-test.
    pub(super) wgmma: Option<Wgmma>,
    /// By [`Product::class`], each with its [excess](Self::excess) when it was timed.
    winners: HashMap<Product, (Choice, f64)>,
}

impl LinearPlanner {
    pub(super) fn new(cx: &Lowering<'_>, formats: impl Iterator<Item = MatrixFormat>) -> Result<Self> {
        let target = cx.target;
        let untuned =
            Self::untuned(target.card, target.modules, cx.program.dtype(), target.settings, formats)?;
        Ok(Self { is_plain: cx.form(OpKind::Linear) == Form::Plain, forced: target.tuner.forced, ..untuned })
    }

    /// One that follows the rule.
    pub(super) fn untuned(
        card: &Card,
        modules: &Modules,
        dtype: DType,
        settings: Settings,
        formats: impl IntoIterator<Item = MatrixFormat>,
    ) -> Result<Self> {
        let mut kernels = vec![];
        for format in [MatrixFormat::DENSE].into_iter().chain(formats) {
            if kernels.iter().all(|&(known, _)| known != format) {
                kernels.push((format, Kernels::new(modules, dtype, format)?));
            }
        }
        Ok(Self {
            kernels,
            is_plain: false,
            multiprocessors: card.multiprocessors,
            invariant: settings.batch_invariant,
            forced: None,
            has_library: false,
            wgmma: None,
            winners: HashMap::new(),
        })
    }

    /// The blocks that fill the card: two to a multiprocessor, so that one hides the other's waits.
    fn full_grid(&self) -> usize {
        2 * self.multiprocessors
    }

    /// Partial sums that the workspace holds. Ordinarily K is split only in the last wave.
    pub(super) fn workspace_floats(&self) -> usize {
        let (grids, large) =
            (if self.invariant { 4 } else { 2 }, self.kernels[0].1.tuned[Variant::Large as usize]);
        grids * self.full_grid().max(MAX_SPLITS) * large.rows() * large.columns()
    }

    /// A warp that counts itself holds a tile of 16 x 16 at least.
    pub(super) fn counters(&self) -> usize {
        self.workspace_floats() / 256
    }

    fn kernels(&self, product: Product) -> &Kernels {
        let found = self.kernels.iter().find(|(format, _)| *format == product.format);
        &found.expect("the planner was given every format").1
    }

    fn kernel(&self, product: Product, variant: Variant) -> Kernel {
        self.kernels(product).tuned[variant as usize]
    }

    fn has_kernel(&self, product: Product, choice: Choice) -> bool {
        let count = self.kernels(product).tuned.len();
        !matches!(choice, Choice::Kernel(variant, _) | Choice::Balanced(variant) if variant as usize >= count)
    }

    pub(super) fn plain_plan(&self, product: Product) -> LinearPlan {
        let kernel = self.kernels(product).plain;
        let column_tiles = product.columns.div_ceil(kernel.columns());
        LinearPlan { kernel, column_tiles, cuts: Cuts::even(1), variant: None, launch_rows: product.rows }
    }

    fn plan(&self, product: Product, variant: Variant, splits: usize) -> LinearPlan {
        let kernel = self.kernel(product, variant);
        let column_tiles = product.column_tiles(&kernel);
        let floats_per_row = splits * column_tiles * kernel.columns();
        let launch_rows = match splits {
            1 => product.rows,
            _ => self.workspace_floats() / floats_per_row / kernel.rows() * kernel.rows(),
        };
        LinearPlan { kernel, column_tiles, cuts: Cuts::even(splits), variant: Some(variant), launch_rows }
    }

    fn balanced_plan(&self, product: Product, variant: Variant) -> LinearPlan {
        let plan = self.plan(product, variant, 1);
        let tiles = product.rows.div_ceil(plan.kernel.rows()) * plan.column_tiles;
        let most_parts = self.workspace_floats() / (plan.kernel.rows() * plan.kernel.columns());
        // One block merges a tile's parts, so a lower tile may have more of them.
        let most_splits = MAX_SPLITS * self.kernel(product, Variant::Large).rows() / plan.kernel.rows();
        LinearPlan {
            cuts: Cuts::balanced(tiles, product.steps(), self.multiprocessors, [most_splits, most_parts]),
            ..plan
        }
    }

    /// `None` for a library or `wgmma`.
    pub(super) fn plan_of(&self, product: Product, choice: Choice) -> Option<LinearPlan> {
        match choice {
            Choice::Kernel(variant, splits) => Some(self.plan(product, variant, splits)),
            Choice::Balanced(variant) => Some(self.balanced_plan(product, variant)),
            Choice::Wgmma(_) | Choice::Library => None,
        }
    }

    /// `None` for a library or `wgmma`, whose tiles are their own.
    pub(super) fn work(&self, product: Product, choice: Choice) -> Option<LinearWork> {
        let (plan, steps) = (self.plan_of(product, choice)?, product.steps());
        let useful = 2.0 * (product.rows * product.weight_rows()) as f64 * product.depth as f64;
        let mut work = LinearWork { useful, ..LinearWork::default() };
        for first in (0..product.rows).step_by(plan.launch_rows) {
            let (row_tiles, height) = plan.row_tiles(plan.launch_rows.min(product.rows - first));
            let tiles = row_tiles * plan.column_tiles;
            let waves = plan.cuts.busiest(tiles, steps, self.multiprocessors) as f64 / steps as f64;
            let wave = self.multiprocessors * height * plan.kernel.columns() * stride_of(product.depth);
            work.issued += 2.0 * waves * wave as f64;
            work.waves += waves;
            work.padded_rows += row_tiles * height;
            work.tiles += tiles;
            work.launches += 1;
        }
        Some(work)
    }

    /// The work that a tiled choice issues, over the rule's. Other algorithms have other rates, and count as 1.
    fn excess(&self, product: Product, choice: Choice) -> f64 {
        let issued = |choice| self.work(product, choice).map_or(1.0, |work| work.issued);
        match choice {
            Choice::Kernel(variant, _) | Choice::Balanced(variant)
                if variant.is_tiled() && product.rows > FEW_ROWS =>
            {
                issued(choice) / issued(self.by_rule(product))
            }
            _ => 1.0,
        }
    }

    pub(super) fn choose(&self, product: Product) -> Choice {
        let forced = self.forced.map(|choice| match choice {
            Choice::Kernel(variant, _) | Choice::Balanced(variant) if self.invariant => {
                Choice::Kernel(variant, self.invariant_splits(product))
            }
            Choice::Kernel(variant, splits) => Choice::Kernel(variant, splits.min(product.steps())),
            Choice::Wgmma(tiling) => self.wgmma.as_ref().map_or(choice, |own| own.nearest(product, tiling)),
            Choice::Balanced(_) | Choice::Library => choice,
        });
        // Tiles that won at 256 rows may be half empty at 129.
        let suits = |&&(winner, excess): &&(Choice, f64)| {
            self.allows(product, winner) && self.excess(product, winner) <= MOST_DRIFT * excess.max(1.0)
        };
        (forced.filter(|&choice| self.allows(product, choice)))
            .or_else(|| self.winners.get(&product.class()).filter(suits).map(|winner| winner.0))
            .unwrap_or_else(|| self.by_rule(product))
    }

    pub(super) fn adopt(&mut self, product: Product, winner: Choice) {
        let excess = self.excess(product, winner);
        self.winners.insert(product.class(), (winner, excess));
    }

    pub(super) fn uses_library(&self) -> bool {
        self.has_library
            && (self.forced == Some(Choice::Library)
                || self.winners.values().any(|winner| winner.0 == Choice::Library))
    }

    /// Where bits must not depend on the batch, the split is the one that suits a single row. The tiled
    /// kernels then all give the same bits, so any of them may serve.
    fn invariant_splits(&self, product: Product) -> usize {
        self.splits(product, product.column_tiles(&self.kernel(product, Variant::Small)), LEAST_PART_STEPS)
    }

    /// As many as fill the card, while each keeps `least_steps`.
    fn splits(&self, product: Product, blocks: usize, least_steps: usize) -> usize {
        (self.full_grid() / blocks).min(product.steps() / least_steps).clamp(1, MAX_SPLITS)
    }

    fn fills_card(&self, product: Product, variant: Variant) -> bool {
        product.column_tiles(&self.kernel(product, variant)) >= self.full_grid()
    }

    /// Whether the medium tiles cover the rows in as few tiles as the large ones, and so with less padding.
    fn suits_medium(&self, product: Product) -> bool {
        let row_tiles = |variant| product.rows.div_ceil(self.kernel(product, variant).rows());
        product.rows > self.kernel(product, Variant::Small).rows()
            && row_tiles(Variant::Medium) == row_tiles(Variant::Large)
    }

    fn tile_by_rule(&self, product: Product) -> Variant {
        let height = |variant| self.kernel(product, variant).rows();
        let is_narrow = match self.invariant {
            // The fixed split was chosen for the small tile's columns.
            true => product.rows <= height(Variant::Large) && !self.fills_card(product, Variant::Small),
            // K is long enough to split, and even the most parts of large tiles would leave half of the card idle.
            false => {
                let tiles = self.plan(product, Variant::Large, 1).column_tiles
                    * product.rows.div_ceil(height(Variant::Large));
                product.steps() >= 2 * LEAST_PART_STEPS && 2 * tiles * MAX_SPLITS <= self.multiprocessors
            }
        };
        if !self.invariant && product.rows <= height(Variant::Short) {
            Variant::Short
        } else if is_narrow || product.rows <= height(Variant::Small) {
            Variant::Small
        } else if self.suits_medium(product) {
            Variant::Medium
        } else {
            Variant::Large
        }
    }

    fn by_rule(&self, product: Product) -> Choice {
        if self.invariant {
            return Choice::Kernel(self.tile_by_rule(product), self.invariant_splits(product));
        }
        let kernel = |variant| self.kernel(product, variant);
        let covers = |variant: Variant| product.rows <= kernel(variant).rows();
        // A streaming warp takes twice as much of K in a turn below 8 bits.
        let turn = if product.format.bits < 8 { 32 } else { 16 };
        // With the fewest steps that keep one of the kernel's blocks busy.
        let (variant, least_steps) =
            if covers(Variant::Wide) && (product.gated || self.fills_card(product, Variant::Wide)) {
                (Variant::Wide, turn)
            } else if covers(Variant::Narrow) {
                (Variant::Narrow, 2 * turn)
            } else if covers(Variant::Tall) {
                (Variant::Tall, turn)
            } else {
                return Choice::Balanced(self.tile_by_rule(product));
            };
        Choice::Kernel(variant, self.splits(product, product.column_tiles(&kernel(variant)), least_steps))
    }

    /// Whether a choice gives the right result, and keeps to the batch-invariant setting.
    fn allows(&self, product: Product, choice: Choice) -> bool {
        if !self.has_kernel(product, choice) {
            return false;
        }
        if let Choice::Wgmma(tiling) = choice {
            return self.wgmma.as_ref().is_some_and(|wgmma| wgmma.allows(product, tiling));
        }
        if let Choice::Balanced(_) = choice {
            return !self.invariant;
        }
        let Choice::Kernel(variant, splits) = choice else {
            let can_finish = !product.has_epilogue() || product.columns.is_multiple_of(4);
            return self.has_library
                && product.format == MatrixFormat::DENSE
                && product.rows > FEW_ROWS
                && can_finish;
        };
        let plan = self.plan(product, variant, splits);
        // The streaming kernels sum K in another order than the tiled ones.
        let keeps_bits = !variant.streams() && splits == self.invariant_splits(product);
        (keeps_bits || !self.invariant)
            && (!variant.streams() || product.rows <= plan.kernel.rows())
            // A gate and its up must meet in one block.
            && !(product.gated && variant == Variant::Narrow)
            && splits <= product.steps()
            && plan.launch_rows > 0
    }

    /// The choices that are worth timing. The rule's own comes first.
    pub(super) fn candidates(&self, product: Product) -> Vec<Choice> {
        let usual = self.by_rule(product);
        let is_plausible = |variant, splits| {
            let LinearPlan { kernel, launch_rows, .. } = self.plan(product, variant, splits);
            let suits_rows = match variant {
                Variant::Narrow | Variant::Wide | Variant::Tall => true,
                Variant::Small => product.rows <= 8 * kernel.rows(),
                Variant::Short => (FEW_ROWS + 1..=kernel.rows()).contains(&product.rows),
                Variant::Medium => self.suits_medium(product),
                Variant::Large | Variant::Huge => product.rows > kernel.rows() / 2,
            };
            let suits_card =
                splits == 1 || (launch_rows >= product.rows && product.steps() >= LEAST_PART_STEPS * splits);
            suits_rows && (suits_card || self.invariant)
        };
        let is_worth_timing = |choice| match choice {
            Choice::Kernel(variant, splits) => is_plausible(variant, splits),
            // An even split is already among the others.
            Choice::Balanced(variant) => {
                let cuts = self.balanced_plan(product, variant).cuts;
                is_plausible(variant, 1) && cuts != Cuts::even(cuts.splits)
            }
            Choice::Wgmma(_) | Choice::Library => false,
        };
        let others = (Choice::all()
            .filter(|&choice| self.has_kernel(product, choice) && is_worth_timing(choice)))
        .chain(self.wgmma.iter().flat_map(|wgmma| wgmma.candidates(product)))
        .chain([Choice::Library])
        .filter(|&choice| choice != usual && self.allows(product, choice));
        [usual].into_iter().chain(others).collect()
    }
}
