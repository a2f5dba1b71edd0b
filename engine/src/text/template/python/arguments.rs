//! Python takes most arguments by position or by name.

use minijinja::value::{Kwargs, from_args};
use minijinja::{Error, ErrorKind, Value};

/// The value of each of `names`. One that is `None` counts as not given.
pub(super) fn bind<const N: usize>(given: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(given)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [const { None }; N];
    for (index, name) in names.into_iter().enumerate() {
        let value = positional.get(index).cloned().or(named.get(name)?);
        bound[index] = value.filter(|value| !value.is_none());
    }
    named.assert_all_used()?;
    Ok(bound)
}

pub(super) fn text(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    argument
        .as_ref()
        .map(|value| value.as_str().ok_or_else(|| super::invalid("expected a string")))
        .transpose()
}

pub(super) fn integer(argument: Option<Value>) -> Result<Option<i64>, Error> {
    argument.map(i64::try_from).transpose()
}

pub(super) fn required<T>(argument: Option<T>) -> Result<T, Error> {
    argument.ok_or_else(|| ErrorKind::MissingArgument.into())
}
