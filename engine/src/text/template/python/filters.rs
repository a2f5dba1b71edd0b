//! Jinja's filters, tests and functions.

use minijinja::value::{Kwargs, Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::filters;

use super::arguments::{bind, integer, text};
use super::methods::{lines, pad};
use super::operators::interpolate;
use super::text::{is_space, str};

type Arguments = Rest<ValueOrKwargs>;

pub(super) fn install(environment: &mut Environment) {
    environment.add_filter("string", str);
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        str(value).trim_matches(|c| characters.map_or(is_space(c), |listed| listed.contains(c))).to_owned()
    });
    environment.add_filter("center", |state: &State, value: &Value, arguments: Arguments| {
        let [width] = bind(&arguments.into_values(), ["width"])?;
        pad(state, &str(value), "center", integer(width)?.unwrap_or(80), " ")
    });
    environment.add_filter("truncate", |state: &mut State, value: &Value, arguments: Arguments| {
        filters::truncate(state, value, named(arguments, ["length", "killwords", "end", "leeway"])?)
    });
    environment.add_filter("wordwrap", |value: &Value, arguments: Arguments| {
        let names = ["width", "break_long_words", "wrapstring", "break_on_hyphens"];
        filters::wordwrap(value, named(arguments, names)?)
    });
    environment.add_filter("format", |pattern: &Value, arguments: Arguments| {
        let mut values = arguments.into_values();
        let values = values.pop_if(|last| last.is_kwargs()).unwrap_or_else(|| Tuple::new(values).into());
        interpolate(&str(pattern), &values)
    });
    environment.add_filter("join", join);
    environment.add_filter("indent", indent);
    environment.add_filter("round", round);
    environment.add_filter("int", int);
    environment.add_filter("float", |value: &Value, arguments: Arguments| -> Result<Value, Error> {
        let [default] = bind(&arguments.into_values(), ["default"])?;
        Ok(to_float(value).map_or(default.unwrap_or(0.0.into()), Value::from))
    });
    for name in ["e", "escape", "forceescape"] {
        environment.add_filter(name, |value: &Value| {
            let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
            entities.into_iter().fold(str(value), |text, (character, entity)| text.replace(character, entity))
        });
    }
    environment.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain);
    // Python cannot iterate over None, and templates test `tools` that way.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
}

fn join(state: &mut State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
    let items = match attribute {
        Some(path) => {
            state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", path)]).into()])?
        }
        None => value.clone(),
    };
    let (items, separator): (Vec<_>, _) =
        (items.try_iter()?.map(|item| str(&item)).collect(), separator.as_ref().map(str).unwrap_or_default());
    state.consume_fuel((items.len() * (1 + separator.len())) as u64)?;
    Ok(items.join(&separator))
}

fn indent(state: &State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let [first, blank] = [first, blank].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let margin = match text(&width) {
        Ok(Some(margin)) => margin.into(),
        _ => pad(state, "", "ljust", integer(width)?.unwrap_or(4), " ")?,
    };
    let whole = str(value) + "\n";
    state.consume_fuel((lines(&whole, false).count() * margin.len()) as u64)?;
    let indented = lines(&whole, false).enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        [if is_indented { &margin } else { "" }, line].concat()
    });
    Ok(indented.collect::<Vec<_>>().join("\n"))
}

fn to_float(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::String => value.as_str()?.trim_matches(is_space).parse().ok(),
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        _ => f64::try_from(value.clone()).ok(),
    }
}

fn int(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [default, base] = bind(&arguments.into_values(), ["default", "base"])?;
    let base = integer(base)?.unwrap_or(10).clamp(2, 36) as u32;
    let exact = match value.as_str() {
        Some(text) => i128::from_str_radix(text.trim_matches(is_space), base).ok(),
        None => i128::try_from(value.clone()).ok(),
    };
    let number = exact.or(to_float(value).filter(|number| number.is_finite()).map(|number| number as i128));
    Ok(number.map_or(default.unwrap_or(0.into()), Value::from))
}

/// Python rounds a tie to the even digit, as Rust's formatting does.
fn round(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [precision, method] = bind(&arguments.into_values(), ["precision", "method"])?;
    let (number, digits) =
        (f64::try_from(value.clone())?, integer(precision)?.unwrap_or(0).clamp(-300, 300) as i32);
    let scale = 10_f64.powi(digits);
    Ok(match (text(&method)?, usize::try_from(digits)) {
        (Some("floor"), _) => ((number * scale).floor() / scale).into(),
        (Some("ceil"), _) => ((number * scale).ceil() / scale).into(),
        (_, Ok(_)) if value.is_integer() => value.clone(),
        (_, Ok(digits)) => format!("{number:.digits$}").parse().unwrap_or(number).into(),
        _ => ((number * scale).round_ties_even() / scale).into(),
    })
}

/// For the library's filters that take their arguments only by name.
fn named<const N: usize>(arguments: Arguments, names: [&'static str; N]) -> Result<Kwargs, Error> {
    let values = bind(&arguments.into_values(), names)?;
    Ok(names.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))).collect())
}
