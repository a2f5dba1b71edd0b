//! Declares a rank's weights by the names of their modules in transformers.

use std::ops::Range;

use everyarch_backend_api::ops::Epilogue;
use everyarch_backend_api::{
    Activation, Encoding, GROUP_ALIGNMENT, NO_COLUMN, Packing, Precision, ProgramBuilder, Result, Value,
    WeightId,
};

use super::split::Split;
use super::{Grouping, Inventory, Part, Picks, Recipe, Role};

impl Part {
    pub(super) fn matrix(module: impl Into<String>, shape: [usize; 2], rows: Picks) -> Self {
        Self { module: module.into(), role: Role::Matrix, shape, rows }
    }
}

/// A matrix, with all that multiplying by it takes.
pub(super) struct Projection {
    weight: WeightId,
    epilogue: Epilogue,
    /// The order in which the matrix takes its input's columns, unless it is their own.
    order: Option<Vec<u32>>,
}

impl Projection {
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

pub(super) struct Loader<'a> {
    builder: &'a ProgramBuilder,
    inventory: &'a dyn Inventory,
    rounding: Option<Packing>,
    recipes: Vec<Recipe>,
    widened: Vec<String>,
}

impl<'a> Loader<'a> {
    pub(super) fn new(
        builder: &'a ProgramBuilder,
        inventory: &'a dyn Inventory,
        rounding: Option<Packing>,
    ) -> Self {
        Self { builder, inventory, rounding, recipes: Vec::new(), widened: Vec::new() }
    }

    /// [`Model::recipes`](super::Model::recipes) and [`Model::widened`](super::Model::widened).
    pub(super) fn finish(self) -> (Vec<Recipe>, Vec<String>) {
        (self.recipes, self.widened)
    }

    pub(super) fn tables(&self) -> [&'static str; 2] {
        self.inventory.tables()
    }

    pub(super) fn gain(&mut self, module: &str, width: usize) -> WeightId {
        let part =
            Part { module: module.into(), role: Role::Gain, shape: [width, 1], rows: Picks::Run(0..width) };
        self.recipes.push(Recipe { parts: vec![part], columns: Picks::Run(0..1) });
        self.builder.gain(width)
    }

    /// An embedding table, which is never kept packed.
    pub(super) fn table(&mut self, module: &str, shape: [usize; 2], columns: Picks) -> WeightId {
        self.matrix(vec![Part::matrix(module, shape, Picks::Run(0..shape[0]))], columns, None)
    }

    /// The output matrix. It is not rounded at load, because every logit would feel its errors.
    pub(super) fn head(&mut self, part: Part) -> Result<Projection> {
        let columns = 0..part.shape[1];
        self.stack(vec![part], columns, None)
    }

    /// Several modules' matrices as one, so that one product serves them all. Its input is `columns`.
    pub(super) fn projection(
        &mut self,
        parts: Vec<Part>,
        columns: Range<usize>,
        bias: bool,
    ) -> Result<Projection> {
        let of_bias = |part: &Part| Part {
            module: part.module.clone(),
            role: Role::Bias,
            shape: [part.shape[0], 1],
            rows: part.rows.clone(),
        };
        let biases: Vec<_> = parts.iter().map(of_bias).collect();
        let mut projection = self.stack(parts, columns, self.rounding)?;
        if bias {
            projection.epilogue.bias = Some(self.builder.bias(rows_of(&biases)));
            self.recipes.push(Recipe { parts: biases, columns: Picks::Run(0..1) });
        }
        Ok(projection)
    }

    /// A rank's part of a gated MLP: gate and up stacked, and down.
    ///
    /// The order of the inner dimension is free, so gate and up make their rows in the order that down
    /// wants, and each rank gets whole groups of it.
    pub(super) fn mlp(
        &mut self,
        [gate, up, down]: [String; 3],
        [hidden, width]: [usize; 2],
        split: Split,
    ) -> Result<[Projection; 2]> {
        let grouping = self.inventory.grouping(&down, [hidden, width])?;
        let (all, stride) = match &grouping {
            Some(grouping) => grouping.sorted(),
            None => (Picks::Run(0..width), self.rounding.map_or(GROUP_ALIGNMENT, |packing| packing.group)),
        };
        let (inner, packing) = arrange(grouping, all.slice(split.aligned(width, stride)), self.rounding);
        let parts = [gate, up].map(|module| Part::matrix(module, [width, hidden], inner.clone()));
        let gate_up = self.stack(parts.into(), 0..hidden, self.rounding)?;
        let down =
            self.matrix(vec![Part::matrix(down, [hidden, width], Picks::Run(0..hidden))], inner, packing);
        Ok([Projection { epilogue: Epilogue::gated(Activation::Silu), ..gate_up }, down.into()])
    }

    fn stack(
        &mut self,
        parts: Vec<Part>,
        input: Range<usize>,
        rounding: Option<Packing>,
    ) -> Result<Projection> {
        let groupings = parts.iter().map(|part| self.inventory.grouping(&part.module, part.shape));
        let mut groupings = groupings.collect::<Result<Vec<_>>>()?;
        groupings.dedup();
        let is_packed = groupings.iter().any(Option::is_some);
        let shared = groupings.pop().flatten().filter(|_| groupings.is_empty());
        let (columns, packing) = arrange(shared, Picks::Run(input.clone()), rounding);
        if is_packed && packing.is_none() {
            self.widened.push(parts[0].module.clone());
        }
        let place = |column: Option<usize>| column.map_or(NO_COLUMN, |column| (column - input.start) as u32);
        let order = matches!(columns, Picks::List(_)).then(|| columns.iter().map(place).collect());
        Ok(Projection { weight: self.matrix(parts, columns, packing), epilogue: Epilogue::NONE, order })
    }

    fn matrix(&mut self, parts: Vec<Part>, columns: Picks, packing: Option<Packing>) -> WeightId {
        let id = match packing {
            Some(packing) => self.builder.encoded(rows_of(&parts), columns.len(), Encoding::Integer(packing)),
            None => self.builder.matrix(rows_of(&parts), columns.len()),
        };
        self.recipes.push(Recipe { parts, columns });
        id
    }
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
