//! Picks the kernel and the split of K for a product: by rule, unless the card has timed the alternatives.

use std::collections::HashMap;
use std::fmt;

use everyarch_backend_api::{
    DType, Form, Op, Precision, Program, Result, Value, WeightId, WeightKind, ops::Epilogue,
};

use crate::abi::{ROW_ALIGNMENT, stride_of};
use crate::kernels::{Kernel, Modules};

/// Past this, merging the parts costs more than spreading them saves.
pub(crate) const MAX_SPLITS: usize = 8;
/// Up to this many rows, reading the weights is all that counts, and a library is not asked.
pub(crate) const FEW_ROWS: usize = 32;
/// A product takes the choice that was timed for the first of these that covers its rows, or for the last.
pub(crate) const ROW_CLASSES: [usize; 9] = [1, 16, 32, 64, 128, 256, 512, 1024, 2048];

/// The fields of an [`Op::Linear`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinearOp {
    pub(crate) input: Value,
    pub(crate) weight: WeightId,
    pub(crate) epilogue: Epilogue,
    pub(crate) out: Value,
}

impl LinearOp {
    pub(crate) fn all(program: &Program) -> impl Iterator<Item = Self> {
        program.ops().iter().filter_map(|op| match *op {
            Op::Linear(everyarch_backend_api::ops::Linear { input, weight, epilogue, out, .. }) => {
                Some(Self { input, weight, epilogue, out })
            }
            _ => None,
        })
    }

    pub(crate) fn product(&self, program: &Program, rows: usize) -> Product {
        let out = program.shape(self.out);
        Product {
            rows,
            columns: out.width,
            depth: program.shape(self.input).width,
            gated: self.epilogue.gated,
            biased: self.epilogue.bias.is_some(),
            out_is_f32: out.precision == Precision::Full,
            bits: match program.weight(self.weight).kind {
                WeightKind::Matrix(everyarch_backend_api::Encoding::Integer(packing)) => packing.bits,
                _ => 16,
            },
        }
    }
}

/// All that decides the best way to run a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub(crate) rows: usize,
    /// Of the output. A gated product's weight has twice as many rows.
    pub(crate) columns: usize,
    pub(crate) depth: usize,
    pub(crate) gated: bool,
    pub(crate) biased: bool,
    pub(crate) out_is_f32: bool,
    /// Bits in an element of the weight: 16, 8 or 4.
    pub(crate) bits: usize,
}

impl Product {
    pub(crate) fn steps(&self) -> usize {
        stride_of(self.depth) / ROW_ALIGNMENT
    }

    pub(crate) fn weight_rows(&self) -> usize {
        self.columns << u32::from(self.gated)
    }

    pub(crate) fn has_epilogue(&self) -> bool {
        self.gated || self.biased
    }

    /// Of a row of f32 sums, before the epilogue.
    pub(crate) fn sum_row_bytes(&self) -> usize {
        4 * self.weight_rows()
    }

    fn column_tiles(&self, kernel: &Kernel) -> usize {
        self.columns.div_ceil(kernel.columns() >> u32::from(self.gated))
    }

    fn class(self) -> Self {
        let [.., most] = ROW_CLASSES;
        Self { rows: ROW_CLASSES.into_iter().find(|&rows| rows >= self.rows).unwrap_or(most), ..self }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{} {}-bit", self.rows, self.columns, self.depth, self.bits)?;
        let marks = [(self.gated, " gated"), (self.biased, " biased"), (self.out_is_f32, " to f32")];
        marks.iter().filter(|mark| mark.0).try_for_each(|mark| f.write_str(mark.1))
    }
}

/// One of the tuned kernels, in any layout of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(crate) enum Variant {
    Narrow,
    Wide,
    Tall,
    Small,
    Large,
    /// No rule picks it: it runs only where it has won.
    Huge,
}

impl Variant {
    pub(crate) const ALL: [Self; 6] =
        [Self::Narrow, Self::Wide, Self::Tall, Self::Small, Self::Large, Self::Huge];

    pub(crate) fn name(self) -> &'static str {
        ["stream_narrow", "stream_wide", "stream_tall", "tile_small", "tile_large", "tile_huge"]
            [self as usize]
    }

    fn streams(self) -> bool {
        self <= Self::Tall
    }
}

/// A way to run a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    /// With this many parts of K.
    Kernel(Variant, usize),
    Library,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(variant, splits) => write!(f, "{}/{splits}", variant.name()),
            Self::Library => f.write_str("blas"),
        }
    }
}

/// How to launch a product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinearPlan {
    pub(crate) kernel: Kernel,
    pub(crate) column_tiles: usize,
    pub(crate) splits: usize,
    /// The most rows for one launch, so that their partial sums fit the workspace.
    pub(crate) launch_rows: usize,
}

/// The kernels for one layout of weights.
struct Kernels {
    /// By [`Variant`].
    tuned: Vec<Kernel>,
    plain: Kernel,
}

impl Kernels {
    fn new(modules: &Modules, dtype: DType, layout: &str) -> Result<Self> {
        let get = |variant: &str| modules.get(&format!("linear_{variant}{layout}"), dtype);
        let tuned = Variant::ALL.iter().map(|variant| get(variant.name())).collect::<Result<_>>()?;
        Ok(Self { tuned, plain: get("plain")? })
    }
}

pub(crate) struct LinearPlanner {
    dense: Kernels,
    int8: Kernels,
    int4: Kernels,
    form: Form,
    multiprocessors: usize,
    pub(crate) invariant: bool,
    /// What the user asked for, wherever it can serve.
    pub(crate) forced: Option<Choice>,
    /// Whether a library's session is open.
    pub(crate) has_library: bool,
    /// By [`Product::class`].
    winners: HashMap<Product, Choice>,
}

impl LinearPlanner {
    pub(crate) fn new(
        modules: &Modules,
        dtype: DType,
        multiprocessors: usize,
        form: Form,
        invariant: bool,
    ) -> Result<Self> {
        let kernels = |layout| Kernels::new(modules, dtype, layout);
        let (dense, int8, int4) = (kernels("")?, kernels("_int8")?, kernels("_int4")?);
        let (forced, has_library, winners) = Default::default();
        Ok(Self { dense, int8, int4, form, multiprocessors, invariant, forced, has_library, winners })
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.form == Form::Plain
    }

    /// The blocks that fill the card: two to a multiprocessor, so that one hides the other's waits.
    fn full_grid(&self) -> usize {
        2 * self.multiprocessors
    }

    /// Partial sums that the workspace holds. Ordinarily K is split only while the grid is not full.
    pub(crate) fn workspace_floats(&self) -> usize {
        let (grids, large) = (if self.invariant { 4 } else { 1 }, self.dense.tuned[Variant::Large as usize]);
        grids * self.full_grid().max(MAX_SPLITS) * large.rows() * large.columns()
    }

    /// A warp that counts itself holds a tile of 16 x 16 at least.
    pub(crate) fn counters(&self) -> usize {
        self.workspace_floats() / 256
    }

    fn kernels(&self, product: Product) -> &Kernels {
        match product.bits {
            4 => &self.int4,
            8 => &self.int8,
            _ => &self.dense,
        }
    }

    fn kernel(&self, product: Product, variant: Variant) -> Kernel {
        self.kernels(product).tuned[variant as usize]
    }

    pub(crate) fn plain_plan(&self, product: Product) -> LinearPlan {
        let kernel = self.kernels(product).plain;
        let column_tiles = product.columns.div_ceil(kernel.columns());
        LinearPlan { kernel, column_tiles, splits: 1, launch_rows: product.rows }
    }

    pub(crate) fn plan(&self, product: Product, variant: Variant, splits: usize) -> LinearPlan {
        let kernel = self.kernel(product, variant);
        let column_tiles = product.column_tiles(&kernel);
        let floats_per_row = splits * column_tiles * kernel.columns();
        let launch_rows = match splits {
            1 => product.rows,
            _ => self.workspace_floats() / floats_per_row / kernel.rows() * kernel.rows(),
        };
        LinearPlan { kernel, column_tiles, splits, launch_rows }
    }

    pub(crate) fn choose(&self, product: Product) -> Choice {
        let forced = self.forced.map(|choice| match choice {
            Choice::Kernel(variant, _) if self.invariant => {
                Choice::Kernel(variant, self.invariant_splits(product))
            }
            Choice::Kernel(variant, splits) => Choice::Kernel(variant, splits.min(product.steps())),
            Choice::Library => choice,
        });
        (forced.into_iter().chain(self.winners.get(&product.class()).copied()))
            .find(|&choice| self.allows(product, choice))
            .unwrap_or_else(|| self.by_rule(product))
    }

    pub(crate) fn adopt(&mut self, product: Product, winner: Choice) {
        self.winners.insert(product.class(), winner);
    }

    pub(crate) fn uses_library(&self) -> bool {
        self.has_library
            && self.forced.iter().chain(self.winners.values()).any(|&choice| choice == Choice::Library)
    }

    /// Where bits must not depend on the batch, the split is the one that suits a single row. The tiled
    /// kernels then all give the same bits, so any of them may serve.
    fn invariant_splits(&self, product: Product) -> usize {
        self.splits(product, product.column_tiles(&self.kernel(product, Variant::Small)), 8)
    }

    /// As many as fill the card, while each keeps `least_steps`.
    fn splits(&self, product: Product, blocks: usize, least_steps: usize) -> usize {
        (self.full_grid() / blocks).min(product.steps() / least_steps).clamp(1, MAX_SPLITS)
    }

    fn by_rule(&self, product: Product) -> Choice {
        let kernel = |variant| self.kernel(product, variant);
        let fills_card = |variant| product.column_tiles(&kernel(variant)) >= self.full_grid();
        let covers = |variant: Variant| {
            product.rows <= kernel(variant).rows() && !(self.invariant && variant.streams())
        };
        // A streaming warp takes twice as much of K in a turn at 4 bits.
        let turn = if product.bits == 4 { 32 } else { 16 };
        // With the fewest steps that keep one of the kernel's blocks busy.
        let (variant, least_steps) = if covers(Variant::Wide) && (product.gated || fills_card(Variant::Wide))
        {
            (Variant::Wide, turn)
        } else if covers(Variant::Narrow) {
            (Variant::Narrow, 2 * turn)
        } else if covers(Variant::Tall) {
            (Variant::Tall, turn)
        } else if covers(Variant::Small) || (covers(Variant::Large) && !fills_card(Variant::Small)) {
            (Variant::Small, 8)
        } else {
            (Variant::Large, 16)
        };
        let blocks = product.column_tiles(&kernel(variant)) * product.rows.div_ceil(kernel(variant).rows());
        match self.invariant {
            true => Choice::Kernel(variant, self.invariant_splits(product)),
            false => Choice::Kernel(variant, self.splits(product, blocks, least_steps)),
        }
    }

    /// Whether a choice gives the right result, and keeps to the batch-invariant setting.
    fn allows(&self, product: Product, choice: Choice) -> bool {
        let Choice::Kernel(variant, splits) = choice else {
            let can_finish = !product.has_epilogue() || product.columns.is_multiple_of(4);
            return self.has_library && product.bits == 16 && product.rows > FEW_ROWS && can_finish;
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
    pub(crate) fn candidates(&self, product: Product) -> Vec<Choice> {
        let usual = self.by_rule(product);
        let is_plausible = |variant, splits| {
            let LinearPlan { kernel, launch_rows, .. } = self.plan(product, variant, splits);
            let suits_rows = match variant {
                Variant::Narrow | Variant::Wide | Variant::Tall => true,
                Variant::Small => product.rows <= 8 * kernel.rows(),
                Variant::Large | Variant::Huge => product.rows > kernel.rows() / 2,
            };
            let suits_card = splits == 1 || (launch_rows >= product.rows && product.steps() >= 8 * splits);
            suits_rows && (suits_card || self.invariant)
        };
        let kernels = (Variant::ALL.into_iter())
            .flat_map(|variant| (1..=MAX_SPLITS).map(move |splits| (variant, splits)))
            .filter(|&(variant, splits)| is_plausible(variant, splits))
            .map(|(variant, splits)| Choice::Kernel(variant, splits));
        let others = kernels
            .chain([Choice::Library])
            .filter(|&choice| choice != usual && self.allows(product, choice));
        [usual].into_iter().chain(others).collect()
    }
}
