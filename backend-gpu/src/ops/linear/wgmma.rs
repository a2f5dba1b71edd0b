//! Hopper's own kernels for 16-bit weights. They are candidates for tuning once they have passed a self-test of
//! their own, and a card on which they fail goes on with the others.

use std::collections::HashMap;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use everyarch_backend_api::conformance::{Outcome, Scale, cases};
use everyarch_backend_api::{Backend, DType, Error, ErrorKind, Form, OpKind, Program, Result, Settings};
use parking_lot::Mutex;

use super::choice::{Choice, LINEAR_VARIABLE, MAX_SPLITS};
use super::planner::FEW_ROWS;
use super::product::Product;
use super::{Matmul, linears};
use crate::abi::{BOX_DEPTH, LinearArguments, MappedLinearArguments, TensorMap, stride_of};
use crate::device::{BoxedMatrix, Kernel, Stream};
use crate::lowering::{Launcher, Lowering, Target};
use crate::setting;
use crate::tuning::{Tuner, is_worth_timing};
use crate::weights::MatrixFormat;

const WGMMA_VARIABLE: &str = "EVERYARCH_WGMMA";

/// The narrower tile first.
pub(super) const NAMES: [&str; 2] = ["wgmma_small", "wgmma_large"];

/// Conformance cases, with the parts of K for each. Between them they have several tiles for a block, ragged edges
/// on every side, both boxes of the weight in either arrangement, and several turns of the ring.
const SELF_TEST: [(&str, usize); 3] =
    [("bias-129x131x203", 1), ("gated-70x37x1056", 1), ("gated-130x40x136", 2)];

/// A kernel, and a split of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tiling {
    /// Its place in [`NAMES`].
    kernel: usize,
    splits: usize,
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", NAMES[self.kernel], self.splits)
    }
}

fn tilings() -> impl Iterator<Item = Tiling> {
    (0..NAMES.len()).flat_map(|kernel| (1..=MAX_SPLITS).map(move |splits| Tiling { kernel, splits }))
}

pub(super) fn choices() -> impl Iterator<Item = Choice> {
    tilings().map(Choice::Wgmma)
}

/// The kernel's parameter is aligned to 64 bytes, so the driver copies up to that many past its last field.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Padded(MappedLinearArguments, [u64; 8]);

/// The kernels, for one program.
pub(super) struct Wgmma {
    /// As in [`NAMES`].
    kernels: Vec<Kernel>,
    multiprocessors: usize,
    /// The partial sums that the workspace holds.
    workspace_floats: usize,
}

impl Wgmma {
    /// Nothing says that `wgmma` sums in the order of the other tiles, so the batch-invariant setting does without.
    pub(super) fn new(cx: &Lowering<'_>, workspace_floats: usize) -> Result<Option<Self>> {
        if cx.target.settings.batch_invariant || !cx.target.tuner.wgmma.allow(cx.program.dtype()) {
            return Ok(None);
        }
        let get = |name| Ok(cx.kernel(&format!("linear_{name}"))?.serving(OpKind::Linear, Form::Tuned));
        let kernels = NAMES.into_iter().map(get).collect::<Result<_>>()?;
        Ok(Some(Self { kernels, multiprocessors: cx.target.card.multiprocessors, workspace_floats }))
    }

    fn steps(product: Product) -> usize {
        product.depth.div_ceil(BOX_DEPTH as usize)
    }

    fn tiles(&self, product: Product, tiling: Tiling) -> usize {
        let kernel = &self.kernels[tiling.kernel];
        product.rows.div_ceil(kernel.rows()) * product.weight_rows().div_ceil(kernel.columns())
    }

    fn most_splits(&self, product: Product, tiling: Tiling) -> usize {
        let kernel = &self.kernels[tiling.kernel];
        let floats = self.tiles(product, tiling) * kernel.rows() * kernel.columns();
        (self.workspace_floats / floats.max(1)).min(Self::steps(product)).max(1)
    }

    pub(super) fn allows(&self, product: Product, tiling: Tiling) -> bool {
        product.format == MatrixFormat::DENSE && tiling.splits <= self.most_splits(product, tiling)
    }

    /// With no more parts than the product can have.
    pub(super) fn nearest(&self, product: Product, tiling: Tiling) -> Choice {
        Choice::Wgmma(Tiling { splits: tiling.splits.min(self.most_splits(product, tiling)), ..tiling })
    }

    /// The choices that are worth timing. First is the one whose busiest multiprocessor has the least to multiply,
    /// and among equals the wider tile, which reads less for it.
    pub(super) fn candidates(&self, product: Product) -> Vec<Choice> {
        let blocks = |tiling: Tiling| self.tiles(product, tiling) * tiling.splits;
        let is_plausible = |&tiling: &Tiling| {
            let suits_card =
                blocks(tiling) <= self.multiprocessors && Self::steps(product) >= 8 * tiling.splits;
            product.rows > FEW_ROWS && self.allows(product, tiling) && (tiling.splits == 1 || suits_card)
        };
        let mut plausible: Vec<_> = tilings().filter(is_plausible).collect();
        plausible.sort_by_key(|&tiling| {
            let turns =
                blocks(tiling).div_ceil(self.multiprocessors) * Self::steps(product).div_ceil(tiling.splits);
            (turns * self.kernels[tiling.kernel].columns(), tiling.splits, NAMES.len() - tiling.kernel)
        });
        plausible.into_iter().map(Choice::Wgmma).collect()
    }

    /// The maps are made for each launch and travel in its arguments, so a graph keeps its own.
    pub(super) fn launch(
        &self,
        launcher: &mut Launcher<'_>,
        matmul: &Matmul,
        rows: usize,
        tiling: Tiling,
    ) -> Result<()> {
        let (kernel, product, splits) = (&self.kernels[tiling.kernel], matmul.product(rows), tiling.splits);
        let map = |start, rows, box_rows| {
            let (columns, box_columns) = (stride_of(product.depth), BOX_DEPTH as usize);
            let matrix = BoxedMatrix { start, rows, columns, box_rows, box_columns };
            launcher.queue.stream.driver.tensor_map(&matrix).map(|opaque| TensorMap { opaque })
        };
        let (tiles, row_tiles) = (self.tiles(product, tiling), rows.div_ceil(kernel.rows()) as u32);
        let arguments = MappedLinearArguments {
            input: map(matmul.arguments.input, rows, kernel.rows())?,
            weight: map(matmul.arguments.weight, product.weight_rows(), kernel.columns() / 2)?,
            linear: LinearArguments {
                rows: rows as u32,
                row_tiles,
                splits: splits as u32,
                ..matmul.arguments
            },
            tiles: tiles as u32,
            steps: Self::steps(product) as u32,
        };
        // A block fills its multiprocessor. Beside an all-reduce, each takes one tile, so that they share the card.
        let resident = if launcher.part.is_some() { tiles } else { self.multiprocessors / splits };
        let blocks = resident.clamp(1, tiles);
        launcher.launch(kernel, [blocks, 1, splits], &Padded(arguments, [0; 8]))
    }
}

/// Whether a card may use the kernels.
#[derive(Default)]
pub(crate) enum Verdicts {
    #[default]
    Off,
    /// In the self-test itself.
    OnTrial,
    /// For each format that has been tried, whether it passed.
    Tried(Mutex<HashMap<DType, bool>>),
}

impl Verdicts {
    pub(crate) fn from_environment() -> Result<Self> {
        let off = setting(WGMMA_VARIABLE, "off", |text| (text == "off").then_some(Self::Off))?;
        Ok(off.unwrap_or(Self::Tried(Mutex::default())))
    }

    fn allow(&self, dtype: DType) -> bool {
        match self {
            Self::Off => false,
            Self::OnTrial => true,
            Self::Tried(verdicts) => verdicts.lock().get(&dtype) == Some(&true),
        }
    }
}

/// Tries the kernels, once for each format, if they could serve `program`. `card_with` gives the card, with another
/// tuner and no self-test.
pub(crate) fn self_test<B: Backend>(
    target: Target<'_>,
    program: &Program,
    card_with: impl Fn(Tuner) -> B,
) -> Result<()> {
    let (forced, dtype, card) = (target.tuner.forced, program.dtype(), &target.card.info.name);
    let is_forced = matches!(forced, Some(Choice::Wgmma(_)));
    let could_win = forced.is_none()
        && target.limits.tokens > FEW_ROWS
        && linears(program).any(|op| {
            Product::of(program, op, 0).format == MatrixFormat::DENSE
                && is_worth_timing(program, program.weight(op.weight))
        });
    if target.settings.batch_invariant || !(is_forced || could_win) {
        return Ok(());
    }
    let is_shipped = || !matches!(target.modules.find(&format!("linear_{}", NAMES[0]), dtype), Ok(None));
    let mut verdicts = match &target.tuner.wgmma {
        Verdicts::Tried(verdicts) if is_shipped() => verdicts.lock(),
        _ if is_forced => {
            let message = format!("{LINEAR_VARIABLE} asks for wgmma, but {card} has no wgmma kernels");
            let help =
                format!("they need an sm_90 card, with {WGMMA_VARIABLE} and EVERYARCH_CUDA_IMAGE unset");
            return Err(Error::new(ErrorKind::Unsupported, message).help(help));
        }
        _ => return Ok(()),
    };
    if verdicts.contains_key(&dtype) {
        return Ok(());
    }
    let failure = first_failure(dtype, card_with);
    verdicts.insert(dtype, failure.is_none());
    let (Some(failure), Some(driver)) = (failure, &target.modules.driver) else { return Ok(()) };
    let what = format!("the wgmma kernels failed their self-test on {card} ({failure})");
    // After an illegal instruction or address, the driver refuses this process everything.
    if let Err(error) = Stream::new(driver).and_then(|stream| stream.synchronize()) {
        return Err(Error::new(error.kind, format!("{what}, and left the card unusable"))
            .help(format!("set {WGMMA_VARIABLE}=off, and report this with the card and driver version")));
    }
    tracing::warn!(
        "{what}, so the other kernels will serve\n  \
         help: report this with the card and driver version; results are not affected"
    );
    Ok(())
}

fn first_failure<B: Backend>(dtype: DType, card_with: impl Fn(Tuner) -> B) -> Option<String> {
    let (cases, mut settings) = (cases(&[dtype], Scale::Tiny), Settings::default());
    settings.graphs = false;
    let mut trials = (0..NAMES.len()).flat_map(|kernel| SELF_TEST.map(|trial| (kernel, trial)));
    trials.find_map(|(kernel, (name, splits))| {
        let is_named = |whole: &str| whole.starts_with("linear/") && whole.rsplit('/').next() == Some(name);
        let case = cases.iter().find(|case| is_named(case.name())).expect("the suite has these cases");
        let tiling = Tiling { kernel, splits };
        match case.run(&card_with(Tuner::trying(Choice::Wgmma(tiling))), settings) {
            Outcome::Passed { kernels, .. }
                if kernels.iter().any(|used| used.kernel.contains(NAMES[kernel])) =>
            {
                None
            }
            Outcome::Passed { .. } => Some(format!("{tiling} did not run {}", case.name())),
            outcome => Some(format!("{tiling} on {}: {outcome}", case.name())),
        }
    })
}
