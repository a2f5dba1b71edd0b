//! What a template expects of Python and of Jinja, where neither MiniJinja nor its companion crate does the same.

mod arguments;
mod cycler;
mod filters;
mod json;
mod methods;
mod operators;
mod text;

use minijinja::{Environment, Error, ErrorKind};

pub(super) use operators::{CONCAT, PERCENT};
pub(super) use text::is_space;

pub(super) fn install(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&text::str(value))?));
    environment.set_unknown_method_callback(methods::call);
    environment.add_filter("tojson", json::tojson);
    environment.add_function("cycler", cycler::cycler);
    filters::install(environment);
    operators::install(environment);
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}
