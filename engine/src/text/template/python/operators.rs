//! Jinja's `%` and `~`. MiniJinja's cannot be replaced, so a template is rewritten to call these.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Rest, Tuple};
use minijinja::{Environment, Error, Value};

use super::invalid;
use super::text::{repr, str};

pub(in crate::text::template) const PERCENT: &str = "__percent";
pub(in crate::text::template) const CONCAT: &str = "__concat";

pub(super) fn install(environment: &mut Environment) {
    environment.add_function(PERCENT, |left: &Value, right: &Value| match left.as_str() {
        Some(pattern) => interpolate(pattern, right).map(Value::from),
        None => remainder(left, right),
    });
    environment.add_function(CONCAT, |values: Rest<Value>| values.iter().map(str).collect::<String>());
}

/// The library formats each conversion, once `%s` and `%r` have Python's text.
pub(super) fn interpolate(pattern: &str, values: &Value) -> Result<String, Error> {
    let is_tuple = values.downcast_object_ref::<Tuple>().is_some();
    let mut next = if is_tuple { values.try_iter()?.collect() } else { vec![values.clone()] }.into_iter();
    let (mut text, mut rest) = (String::new(), pattern);
    while let Some((before, conversion)) = rest.split_once('%') {
        let keyed = conversion.strip_prefix('(').and_then(|keyed| keyed.split_once(')'));
        let conversion = keyed.map_or(conversion, |(_, conversion)| conversion);
        let length = conversion.find(|c: char| c.is_ascii_alphabetic() || c == '%');
        let (flags, kind) = conversion.split_at(length.ok_or_else(|| invalid("a format is incomplete"))?);
        let mut value = || match keyed {
            Some((key, _)) => values.get_attr(key),
            None => next.next().ok_or_else(|| invalid("a format has too few arguments")),
        };
        let (letter, argument) = match &kind[..1] {
            "%" => ("s", "%".into()),
            "s" => ("s", str(&value()?).into()),
            "r" => ("s", repr(&value()?).into()),
            "d" | "i" => {
                let value = value()?;
                let fraction = f64::try_from(value.clone()).ok().filter(|_| !value.is_integer());
                ("d", fraction.map_or(value, |number| Value::from(number as i128)))
            }
            letter => (letter, value()?),
        };
        text.extend([before, &format(FormatStyle::Printf, &format!("%{flags}{letter}"), &[argument])?]);
        rest = &kind[1..];
    }
    Ok(text + rest)
}

/// It has the sign of the divisor.
fn remainder(left: &Value, right: &Value) -> Result<Value, Error> {
    let number =
        |value: &Value| bool::try_from(value.clone()).map_or(value.clone(), |flag| u8::from(flag).into());
    let (left, right) = (number(left), number(right));
    let by_zero = || invalid("a remainder of division by zero");
    if left.is_integer() && right.is_integer() {
        let divisor = i128::try_from(right)?;
        let rest = i128::try_from(left)?.checked_rem_euclid(divisor).ok_or_else(by_zero)?;
        return Ok(Value::from(if divisor < 0 && rest > 0 { rest + divisor } else { rest }));
    }
    let divisor = Some(f64::try_from(right)?).filter(|&divisor| divisor != 0.0).ok_or_else(by_zero)?;
    let rest = f64::try_from(left)? % divisor;
    Ok(Value::from(if rest * divisor < 0.0 { rest + divisor } else { rest }))
}
