//! Declares a rank's weights by the names of their modules in transformers.

mod experts;

use std::cell::{Cell, RefCell};
use std::ops::Range;

use everyarch_backend_api::ops::Epilogue;
use everyarch_backend_api::{
    Activation, Encoding, ErrorKind, GROUP_ALIGNMENT, KvFormat, NO_COLUMN, Packing, Precision,
    ProgramBuilder, Rank, Result, Value, WeightId, w8a8,
};

use super::config::Config;
use super::split::Split;
use super::{Model, Placement};
use crate::checkpoint::{Grouping, Inventory, Part, Picks, Recipe, Role};

/// Planning a quantised model takes time for each input of each matrix. This is three times as many as
/// Llama 3.1 405B has.
const MAX_INPUTS: usize = 1 << 26;

/// [`ProgramBuilder::gain`] or [`ProgramBuilder::bias`].
type Declare = fn(&ProgramBuilder, usize) -> WeightId;

/// A matrix, with all that multiplying by it takes.
pub(super) struct Projection {
    weight: WeightId,
    pub(super) epilogue: Epilogue,
    /// The order in which the matrix takes its input's columns, unless it is their own.
    order: Option<Vec<u32>>,
}

impl Projection {
    pub(super) fn times(mut self, scale: f32) -> Self {
        self.epilogue.scale = scale;
        self
    }

    pub(super) fn activated(mut self, activation: Activation) -> Self {
        self.epilogue.activation = activation;
        self
    }

    pub(super) fn apply(self, p: &ProgramBuilder, input: Value, precision: Precision) -> Value {
        let input = match self.order {
            Some(order) => p.gather_columns(input, order),
            None => input,
        };
        p.linear_with(input, self.weight, self.epilogue, precision)
    }
}

impl From<WeightId> for Projection {
    fn from(weight: WeightId) -> Self {
        Self { weight, epilogue: Epilogue::NONE, order: None }
    }
}

/// One rank's program as it is being built, and the recipes of its weights.
pub(crate) struct Loader<'a> {
    pub(super) program: ProgramBuilder,
    pub(super) config: &'a Config,
    pub(super) split: Split,
    pub(super) kv_format: KvFormat,
    pub(super) inventory: &'a dyn Inventory,
    /// See [`Model::context`].
    pub(super) context: Cell<Option<usize>>,
    rounding: Option<Packing>,
    w8a8: bool,
    inputs: Cell<usize>,
    recipes: RefCell<Vec<Recipe>>,
    widened: RefCell<Vec<String>>,
}

impl<'a> Loader<'a> {
    pub(super) fn new(
        config: &'a Config,
        inventory: &'a dyn Inventory,
        placement: Placement,
        index: usize,
    ) -> Self {
        let Placement { dtype, ranks, rounding, w8a8, kv_format } = placement;
        let rank = Rank { index, count: ranks };
        let (program, split) = (ProgramBuilder::for_rank(dtype, rank), Split(rank));
        let (context, inputs, recipes, widened) = Default::default();
        Self {
            program,
            config,
            split,
            kv_format,
            inventory,
            context,
            rounding,
            w8a8,
            inputs,
            recipes,
            widened,
        }
    }

    pub(super) fn finish(self) -> Result<Model> {
        let (recipes, widened, context) = (self.recipes.take(), self.widened.take(), self.context.get());
        Ok(Model { program: self.program.finish()?, recipes, widened, context })
    }

    /// Some of a norm's `width` gains, each plus `offset`.
    pub(super) fn gain(&self, module: String, width: usize, rows: Picks, offset: f32) -> WeightId {
        self.vector(ProgramBuilder::gain, vec![Part::new(module, Role::Gain, [width, 1], rows)], offset)
    }

    /// The taps of some channels of a depthwise convolution, whose `shape` is its channels and its taps.
    pub(super) fn convolution(&self, module: String, shape: [usize; 2], channels: Picks) -> WeightId {
        self.vector(ProgramBuilder::gain, vec![Part::new(module, Role::Convolution, shape, channels)], 0.0)
    }

    /// Some elements of a tensor that is no module's weight or bias. `declare` says what they are for.
    pub(super) fn parameter(
        &self,
        declare: Declare,
        name: String,
        width: usize,
        rows: Range<usize>,
    ) -> WeightId {
        self.vector(declare, vec![Part::new(name, Role::Parameter, [width, 1], Picks::Run(rows))], 0.0)
    }

    /// The rank's columns of an embedding table, which is never kept packed.
    pub(super) fn table(&self, module: &str, shape: [usize; 2]) -> WeightId {
        self.matrix(vec![Part::whole(module, shape)], self.split.padded(shape[1]), Encoding::Dense)
    }

    /// The rank's rows of the output matrix. It is not rounded at load, because every logit would feel its
    /// errors.
    pub(super) fn head(&self, module: &str, shape: [usize; 2]) -> Result<Projection> {
        self.stack(vec![Part::matrix(module, shape, self.split.padded(shape[0]))], 0..shape[1], None)
    }

    /// A matrix of which every rank has the whole.
    pub(super) fn whole(&self, module: String, shape: [usize; 2]) -> Result<Projection> {
        self.projection(vec![Part::whole(module, shape)], 0..shape[1], false)
    }

    /// Several modules' matrices as one, so that one product serves them all. Its input is `columns`.
    pub(super) fn projection(
        &self,
        parts: Vec<Part>,
        columns: Range<usize>,
        bias: bool,
    ) -> Result<Projection> {
        let mut projection = match self.w8a8 {
            true => self.matrix(parts.clone(), Picks::Run(columns), Encoding::W8A8).into(),
            false => self.stack(parts.clone(), columns, self.rounding)?,
        };
        projection.epilogue.bias = bias.then(|| self.bias(parts));
        Ok(projection)
    }

    /// The same for small matrices that steer the rest, such as a router. They are never kept packed.
    pub(super) fn unrounded(&self, parts: Vec<Part>, bias: bool) -> Projection {
        let mut projection =
            Projection::from(self.matrix(parts.clone(), parts[0].columns.clone(), Encoding::Dense));
        projection.epilogue.bias = bias.then(|| self.bias(parts));
        projection
    }

    /// Whether one [projection](Self::projection) would keep each of `parts` as it is stored.
    pub(super) fn can_stack_exactly(&self, parts: &[Part]) -> Result<bool> {
        Ok(self.rounding.is_none() && !self.w8a8 && self.groupings(parts)?.len() == 1)
    }

    /// A rank's part of a gated MLP: gate and up stacked, and down. `gate_up` gives the parts that hold some
    /// rows of both.
    ///
    /// The order of the inner dimension is free, so gate and up make their rows in the order that down
    /// wants, and each rank gets whole groups of it.
    pub(super) fn mlp(
        &self,
        gate_up: impl FnOnce(&Picks) -> [Part; 2],
        down: Part,
        bias: bool,
    ) -> Result<[Projection; 2]> {
        let [hidden, width] = down.shape;
        let (inner, encoding) = if self.w8a8 {
            (Picks::Run(self.split.aligned(width, w8a8::BLOCK)), Encoding::W8A8)
        } else {
            let grouping = self.grouping(&down)?;
            let (all, stride) = self.inner_order(grouping.as_ref(), width);
            let (inner, packing) =
                arrange(grouping, all.slice(self.split.aligned(width, stride)), self.rounding);
            (inner, encoding_of(packing))
        };
        let gate_up = self.projection(gate_up(&inner).into(), 0..hidden, bias)?;
        let mut projection = Projection::from(self.matrix(vec![down.clone()], inner, encoding));
        projection.epilogue.bias = (bias && self.split.adds_bias()).then(|| self.bias(vec![down]));
        Ok([gate_up, projection])
    }

    /// An MLP's inner dimension in the order of down's groups, and a stride at which ranks best cut it.
    fn inner_order(&self, down: Option<&Grouping>, width: usize) -> (Picks, usize) {
        match down {
            Some(grouping) => grouping.sorted(),
            None => (Picks::Run(0..width), self.rounding.map_or(GROUP_ALIGNMENT, |packing| packing.group)),
        }
    }

    fn bias(&self, matrices: Vec<Part>) -> WeightId {
        self.vector(ProgramBuilder::bias, matrices.into_iter().map(Part::bias).collect(), 0.0)
    }

    fn vector(&self, declare: Declare, parts: Vec<Part>, offset: f32) -> WeightId {
        let id = declare(&self.program, rows_of(&parts) * parts[0].columns.len());
        self.recipes.borrow_mut().push(Recipe { parts, offset });
        id
    }

    fn grouping(&self, part: &Part) -> Result<Option<Grouping>> {
        self.inputs.set(self.inputs.get() + part.shape[1]);
        if self.inputs.get() > MAX_INPUTS {
            let message = format!("the model's matrices have more than {MAX_INPUTS} inputs in all");
            return Err(self
                .config
                .error(ErrorKind::Unsupported, message)
                .help("check the sizes in this file"));
        }
        self.inventory.grouping(&part.module, part.shape)
    }

    /// Those of `parts`: only one if all are alike.
    fn groupings(&self, parts: &[Part]) -> Result<Vec<Option<Grouping>>> {
        let mut groupings = parts.iter().map(|part| self.grouping(part)).collect::<Result<Vec<_>>>()?;
        groupings.dedup();
        Ok(groupings)
    }

    fn stack(&self, parts: Vec<Part>, input: Range<usize>, rounding: Option<Packing>) -> Result<Projection> {
        let groupings = self.groupings(&parts)?;
        let shared = groupings[0].clone().filter(|_| groupings.len() == 1);
        let (columns, packing) = arrange(shared, Picks::Run(input.clone()), rounding);
        self.note_widening(packing, &groupings, &parts[0]);
        let place = |column: Option<usize>| column.map_or(NO_COLUMN, |column| (column - input.start) as u32);
        let order = matches!(columns, Picks::List(_)).then(|| columns.iter().map(place).collect());
        Ok(Projection {
            weight: self.matrix(parts, columns, encoding_of(packing)),
            epilogue: Epilogue::NONE,
            order,
        })
    }

    /// Records a stack that its files have packed, but that gets no `packing`.
    fn note_widening(&self, packing: Option<Packing>, stored: &[Option<Grouping>], first: &Part) {
        if packing.is_none() && stored.iter().any(Option::is_some) {
            self.widened.borrow_mut().push(first.module.clone());
        }
    }

    fn matrix(&self, mut parts: Vec<Part>, columns: Picks, encoding: Encoding) -> WeightId {
        parts.iter_mut().for_each(|part| part.columns = columns.clone());
        self.matrices(1, rows_of(&parts), parts, encoding)
    }

    /// `count` matrices that have `rows` each.
    fn matrices(&self, count: usize, rows: usize, parts: Vec<Part>, encoding: Encoding) -> WeightId {
        let id = self.program.stacked(count, rows, parts[0].columns.len(), encoding);
        self.recipes.borrow_mut().push(Recipe { parts, offset: 0.0 });
        id
    }
}

fn encoding_of(packing: Option<Packing>) -> Encoding {
    packing.map_or(Encoding::Dense, Encoding::Integer)
}

fn rows_of(parts: &[Part]) -> usize {
    parts.iter().map(|part| part.rows.len()).sum()
}

/// The order in which a matrix keeps `columns`, and its packing.
fn arrange(
    grouping: Option<Grouping>,
    columns: Picks,
    rounding: Option<Packing>,
) -> (Picks, Option<Packing>) {
    match grouping.and_then(|grouping| grouping.arrange(&columns)) {
        Some((order, packing)) => (order, Some(packing)),
        None => (columns, rounding),
    }
}
