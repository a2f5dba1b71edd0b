//! One call written as a JSON object: `{"name": "f", "arguments": {...}}`, in either order.

use std::mem::take;

use serde_json::Value;

use super::json_value::{Step, ValueScanner};
use super::repair::JsonRepair;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
/// The keys that an object may have and still be taken for a call with no marker before it.
pub(in crate::text) const CALL_KEYS: [&str; 5] = ["name", "type", "id", ARGUMENT_KEYS[0], ARGUMENT_KEYS[1]];

#[derive(Clone, Default)]
enum Place {
    #[default]
    BeforeKey,
    Key(ValueScanner),
    BeforeColon,
    BeforeValue,
    Value(ValueScanner),
    /// In the object of the arguments.
    Arguments(JsonRepair),
    AfterValue,
}

/// Reads from after the opening brace.
#[derive(Clone, Default)]
pub(super) struct CallObject {
    /// No marker says that this is a call, so it must look like nothing else.
    unmarked: bool,
    place: Place,
    key: String,
    /// The text of the key or value being read.
    text: String,
    name: Option<String>,
    has_arguments: bool,
    /// The text of the arguments that is not yet taken.
    arguments: String,
}

impl CallObject {
    pub(super) fn new(unmarked: bool) -> Self {
        Self { unmarked, ..Self::default() }
    }

    pub(super) fn push(&mut self, character: char) -> Step {
        match (&mut self.place, character) {
            (Place::Arguments(repair), _) => match repair.push(character, &mut self.arguments) {
                Some(rest) if rest.is_empty() => self.place = Place::AfterValue,
                Some(_) => return Step::Outside,
                None => {}
            },
            (Place::Key(scanner) | Place::Value(scanner), _) => {
                let step = scanner.push(character);
                self.text.extend((step != Step::Outside).then_some(character));
                if step != Step::Inside {
                    let Some(place) = self.take_text() else { return Step::Outside };
                    self.place = place;
                }
                if step == Step::Outside {
                    return self.push(character);
                }
            }
            _ if character.is_whitespace() => {}
            (Place::BeforeKey, '"') => {
                self.place = Place::Key(ValueScanner::default());
                return self.push(character);
            }
            (Place::BeforeColon, ':') => self.place = Place::BeforeValue,
            (Place::BeforeValue, _) => {
                self.place = if character == '{' && self.is_at_arguments() {
                    self.has_arguments = true;
                    Place::Arguments(JsonRepair::default())
                } else {
                    Place::Value(ValueScanner::default())
                };
                return self.push(character);
            }
            (Place::AfterValue, ',') => self.place = Place::BeforeKey,
            (Place::BeforeKey | Place::AfterValue, '}') => {
                if !self.has_arguments && !self.unmarked {
                    (self.has_arguments, self.arguments) = (true, "{}".into());
                }
                return Step::Last;
            }
            _ => return Step::Outside,
        }
        Step::Inside
    }

    /// The tool's name, once this is known to be a call.
    pub(super) fn name(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| self.has_arguments)
    }

    pub(super) fn is_in_arguments(&self) -> bool {
        matches!(self.place, Place::Arguments(_))
    }

    pub(super) fn take_arguments(&mut self) -> String {
        take(&mut self.arguments)
    }

    /// Adds what is held back to the arguments.
    pub(super) fn cut(&mut self) {
        if let Place::Arguments(repair) = &mut self.place {
            repair.cut(&mut self.arguments);
        }
    }

    fn is_at_arguments(&self) -> bool {
        !self.has_arguments && ARGUMENT_KEYS.contains(&self.key.as_str())
    }

    /// Takes in a whole key or value, and gives the place after it unless no call could hold it.
    fn take_text(&mut self) -> Option<Place> {
        let value: Value = serde_json::from_str(&take(&mut self.text)).ok()?;
        if matches!(self.place, Place::Key(_)) {
            self.key = value.as_str()?.into();
            let known = CALL_KEYS.contains(&self.key.as_str());
            return (known || !self.unmarked).then_some(Place::BeforeColon);
        }
        if self.key == "name" && self.name.is_none() {
            self.name = Some(value.as_str().filter(|name| !name.is_empty())?.into());
        } else if self.is_at_arguments() {
            // Some models write them as the API does, in a string.
            let text = if value.is_null() { "{}" } else { value.as_str()? };
            serde_json::from_str::<Value>(text).ok().filter(Value::is_object)?;
            (self.has_arguments, self.arguments) = (true, text.into());
        }
        Some(Place::AfterValue)
    }
}
