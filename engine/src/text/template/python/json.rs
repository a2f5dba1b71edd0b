//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML,
//! and a model was trained on the exact bytes.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State};
use serde_json::Value;

use super::text::float;

/// Deeper indents are a mistake, and would multiply the prompt's size.
const MAX_INDENT: usize = 64;
/// As MiniJinja charges for its own filter. Indents make deep values far longer than they came.
const BYTES_PER_FUEL: u64 = 4;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    /// Past this many bytes the fuel is spent, and writing stops.
    room: u64,
}

pub(super) fn tojson(
    state: &State,
    value: &minijinja::Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let invalid = |reason: String| Error::new(ErrorKind::InvalidOperation, format!("tojson: {reason}"));
    let indent = options.get::<Option<minijinja::Value>>("indent")?.map(|indent| match indent.as_i64() {
        Some(width) => " ".repeat(usize::try_from(width).unwrap_or(0).min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("separators must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    let style = Style {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        comma,
        colon,
        room: state.fuel_levels().map_or(u64::MAX, |(_, left)| (left + 1) * BYTES_PER_FUEL),
    };
    options.assert_all_used()?;
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if style.sort_keys {
        value.sort_all_objects();
    }
    let mut json = String::new();
    style.value(&value, 0, &mut json);
    state.consume_fuel((json.len() as u64).div_ceil(BYTES_PER_FUEL))?;
    Ok(json)
}

impl Style {
    fn value(&self, value: &Value, depth: usize, json: &mut String) {
        match value {
            Value::Array(items) => self.list(['[', ']'], items.iter().map(|item| (None, item)), depth, json),
            Value::Object(fields) => {
                self.list(
                    ['{', '}'],
                    fields.iter().map(|(key, item)| (Some(key.as_str()), item)),
                    depth,
                    json,
                );
            }
            Value::String(text) => self.string(text, json),
            _ => match value.as_f64().filter(|_| value.is_f64()) {
                Some(number) => json.push_str(&float(number)),
                None => json.push_str(&value.to_string()),
            },
        }
    }

    fn list<'a>(
        &self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
        json: &mut String,
    ) {
        json.push(open);
        let count = items.len();
        for (index, (key, item)) in items.enumerate() {
            if json.len() as u64 > self.room {
                return;
            }
            self.new_line(depth + 1, json);
            if let Some(key) = key {
                self.string(key, json);
                json.push_str(&self.colon);
            }
            self.value(item, depth + 1, json);
            if index + 1 < count {
                json.push_str(&self.comma);
            } else {
                self.new_line(depth, json);
            }
        }
        json.push(close);
    }

    fn new_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            json.push_str(&indent.repeat(depth));
        }
    }

    fn string(&self, text: &str, json: &mut String) {
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                json.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                json.push(character);
            }
        }
    }
}
