//! Jinja, set up as transformers sets it up.

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind};

use super::python;

/// Bounds a render to about this many instructions, far above what any conversation needs.
const FUEL: u64 = 20_000_000;

pub(super) fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

pub(super) fn new() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax()?);
    environment.set_fuel(Some(FUEL));
    python::install(&mut environment);
    environment.add_function("raise_exception", |message: String| -> Result<(), _> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: &str| {
        strftime(format, jiff::ZonedDateTime::now())
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    environment.add_global("tools", ());
    environment.add_global("documents", ());
    Ok(environment)
}

/// As Python formats a time that has no zone, in the C locale.
pub(in crate::text) fn strftime(format: &str, time: jiff::ZonedDateTime) -> Result<String, jiff::Error> {
    let pieces =
        format.split("%%").map(|piece| piece.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(&time).to_string_with_config(&config, pieces.collect::<Vec<_>>().join("%%"))
}
