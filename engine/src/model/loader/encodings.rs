//! Chooses a weight's encoding from how its parts are stored.

use everyarch_backend_api::{Encoding, ErrorKind, Result};

use super::Loader;
use crate::checkpoint::{Part, Picks, Rounding, Storage};

/// Planning a quantised model takes time for each input of each matrix. This is three times as many as
/// Llama 3.1 405B has.
const MAX_INPUTS: usize = 1 << 26;

impl Loader<'_> {
    pub(super) fn storage(&self, part: &Part) -> Result<Storage> {
        self.inputs.set(self.inputs.get() + part.shape[1]);
        if self.inputs.get() > MAX_INPUTS {
            let message = format!("the model's matrices have more than {MAX_INPUTS} inputs in all");
            return Err(self
                .config
                .error(ErrorKind::Unsupported, message)
                .help("check the sizes in this file"));
        }
        self.inventory.storage(part)
    }

    /// Those of `parts`: only one if all are alike.
    pub(super) fn storages(&self, parts: &[Part]) -> Result<Vec<Storage>> {
        let mut storages = parts.iter().map(|part| self.storage(part)).collect::<Result<Vec<_>>>()?;
        storages.dedup();
        Ok(storages)
    }

    /// The order in which a stack that starts with `first` keeps `columns`, and its encoding.
    pub(super) fn arrange(
        &self,
        storage: &Storage,
        columns: Picks,
        rounding: Option<Rounding>,
        first: &Part,
    ) -> (Picks, Encoding) {
        storage
            .arrange(&columns)
            .unwrap_or_else(|| (columns, self.encoding_of_values(storage, rounding, first)))
    }

    /// The same where `columns` must stay as they are.
    pub(super) fn encoding_in_place(
        &self,
        storage: &Storage,
        columns: &Picks,
        rounding: Option<Rounding>,
        first: &Part,
    ) -> Encoding {
        storage.in_place(columns).unwrap_or_else(|| self.encoding_of_values(storage, rounding, first))
    }

    /// The encoding of a stack that is read as values. One that its files have quantised is recorded.
    pub(super) fn encoding_of_values(
        &self,
        storage: &Storage,
        rounding: Option<Rounding>,
        first: &Part,
    ) -> Encoding {
        if *storage == Storage::Dense {
            return rounding
                .map_or(Encoding::Dense, |rounding| rounding.encoding(self.is_in_last_layer(first)));
        }
        self.widened.borrow_mut().push(first.module.clone());
        Encoding::Dense
    }

    /// Whether it is in the last of more than two layers.
    fn is_in_last_layer(&self, part: &Part) -> bool {
        let layers = self.config.shape.num_hidden_layers;
        layers > 2 && part.module.starts_with(&format!("model.layers.{}.", layers - 1))
    }
}
