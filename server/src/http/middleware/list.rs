//! A flag whose value is a list.

/// The items of JSON or comma-separated lists, or `None` if they allow everything. The error is the
/// text that could not be read.
pub(super) fn parse<T>(values: &[String], item: fn(&str) -> Option<T>) -> Result<Option<Vec<T>>, String> {
    let mut items: Vec<String> = Vec::new();
    for value in values {
        if value.trim_start().starts_with('[') {
            items.extend(serde_json::from_str::<Vec<String>>(value).map_err(|_| value.clone())?);
        } else {
            items.extend(value.split(',').map(String::from));
        }
    }
    if items.iter().any(|text| text.trim() == "*") {
        return Ok(None);
    }
    items.into_iter().map(|text| item(text.trim()).ok_or(text)).collect::<Result<_, _>>().map(Some)
}
