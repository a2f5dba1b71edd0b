//! Declares a rank's weights by the names of their modules in transformers.

mod encodings;
mod experts;
mod mlp;

use std::cell::{Cell, RefCell};
use std::ops::Range;

use everyarch_backend_api::ops::Epilogue;
use everyarch_backend_api::{
    Activation, Encoding, GROUP_ALIGNMENT, KvFormat, NO_COLUMN, Precision, ProgramBuilder, Rank, Result,
    Value, WeightId,
};

pub(super) use self::mlp::GateUp;
use super::config::Config;
use super::split::Split;
use super::{Model, Placement};
use crate::checkpoint::{Inventory, Part, Picks, Recipe, Role, Rounding, Storage};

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
    rounding: Option<Rounding>,
    w8a8: bool,
    /// Of embedding tables and the output head.
    table_rounding: Option<Rounding>,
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
        let Placement { dtype, ranks, rounding, w8a8, rounds_tables, kv_format } = placement;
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
            table_rounding: rounds_tables.then_some(Rounding::Int8),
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

    /// The rank's columns of an embedding table.
    pub(super) fn table(&self, module: &str, shape: [usize; 2]) -> Result<WeightId> {
        let part = Part::whole(module, shape);
        let storage = self.storage(&part)?;
        let columns =
            self.split.padded(shape[1], if storage == Storage::Dense { 1 } else { GROUP_ALIGNMENT });
        let encoding = self.encoding_in_place(&storage, &columns, self.table_rounding, &part);
        Ok(self.matrix(vec![part], columns, encoding))
    }

    /// The rank's rows of the output matrix.
    pub(super) fn head(&self, module: &str, shape: [usize; 2]) -> Result<Projection> {
        self.stack(
            vec![Part::matrix(module, shape, self.split.padded(shape[0], 1))],
            0..shape[1],
            self.table_rounding,
        )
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
        Ok(self.rounding.is_none() && !self.w8a8 && self.storages(parts)?.len() == 1)
    }

    fn bias(&self, matrices: Vec<Part>) -> WeightId {
        self.vector(ProgramBuilder::bias, matrices.into_iter().map(Part::bias).collect(), 0.0)
    }

    fn vector(&self, declare: Declare, parts: Vec<Part>, offset: f32) -> WeightId {
        let id = declare(&self.program, rows_of(&parts) * parts[0].columns.len());
        self.recipes.borrow_mut().push(Recipe { parts, offset });
        id
    }

    fn stack(&self, parts: Vec<Part>, input: Range<usize>, rounding: Option<Rounding>) -> Result<Projection> {
        let storage = Storage::cover(&self.storages(&parts)?);
        let (columns, encoding) = self.arrange(&storage, Picks::Run(input.clone()), rounding, &parts[0]);
        let place = |column: Option<usize>| column.map_or(NO_COLUMN, |column| (column - input.start) as u32);
        let order = matches!(columns, Picks::List(_)).then(|| columns.iter().map(place).collect());
        Ok(Projection { weight: self.matrix(parts, columns, encoding), epilogue: Epilogue::NONE, order })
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

fn rows_of(parts: &[Part]) -> usize {
    parts.iter().map(|part| part.rows.len()).sum()
}
