//! A field of a batch that has one value for all prompts, or one for each.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::http::error::ApiError;

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a value of the right type, or a list with one for each prompt")]
pub(super) enum Each<T> {
    All(T),
    List(Vec<T>),
}

/// One prompt of a batch.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) index: usize,
    pub(super) count: usize,
}

impl Place {
    pub(super) fn pick<'a, T>(self, param: &str, each: &'a Each<T>) -> Result<&'a T, ApiError> {
        match each {
            Each::All(value) => Ok(value),
            Each::List(values) => check_length(param, values.len(), self.count).map(|()| &values[self.index]),
        }
    }

    pub(super) fn given<'a, T>(
        self,
        param: &str,
        each: &'a Option<Each<T>>,
    ) -> Result<Option<&'a T>, ApiError> {
        each.as_ref().map(|each| self.pick(param, each)).transpose()
    }
}

pub(super) fn check_length(param: &str, length: usize, prompts: usize) -> Result<(), ApiError> {
    if length != prompts {
        let message =
            format!("{param} has {length} values for {prompts} prompts; give one for each, or no list");
        return Err(ApiError::invalid(param, message));
    }
    Ok(())
}
