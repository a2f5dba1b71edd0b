//! A flag as the user gave it, under the name that we spell it with.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

/// vLLM's short flags, which clap would read as one flag a letter.
const ONE_DASH: &[&str] = &[
    "tp", "pp", "dp", "ep", "dcp", "pcp", "cc", "ac", "sc", "O", "asc", "dc", "dpa", "dpb", "dpe", "dph",
    "dpl", "dpm", "dpn", "dpp", "dpr", "n", "r",
];

#[derive(Clone)]
pub(super) struct Given {
    /// Without its leading dashes.
    pub(super) name: String,
    pub(super) values: Vec<OsString>,
    /// The config file, if it came from there.
    pub(super) file: Option<String>,
}

impl Given {
    /// Reads `--name` or `--name=value`. As in vLLM, `_` is `-` up to the first dot.
    pub(super) fn parse(word: &OsStr) -> Option<Self> {
        let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=');
        let head = str::from_utf8(parts.next()?).ok()?.strip_prefix('-')?;
        let mut value = parts.next().map(|value| OsStr::from_bytes(value).into());
        let name = match head.strip_prefix('-') {
            Some(name) => name,
            // vLLM's `-ep` is a switch, but SGLang's `--ep` takes a size.
            None if head == "ep" => {
                value.get_or_insert_with(|| "true".into());
                head
            }
            None if ONE_DASH.contains(&head.split('.').next()?) => head,
            None => {
                value = Some(head.strip_prefix('O')?.into());
                "O"
            }
        };
        let (flag, keys) = name.split_at(name.find('.').unwrap_or(name.len()));
        let name = flag.replace('_', "-") + keys;
        (!name.is_empty()).then(|| Self { name, values: value.into_iter().collect(), file: None })
    }

    /// The name without the keys of `--flag.key.key`.
    pub(super) fn flag(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }

    /// Merges `--flag.key.key VALUE`, or the JSON of `--flag VALUE`, into `object`.
    pub(super) fn merge_into(&self, object: &mut Value) {
        let mut place = object;
        for key in self.name.split('.').skip(1) {
            if !place.is_object() {
                *place = json!({});
            }
            place = &mut place[key];
        }
        let text = self.values.first().map(|value| value.to_string_lossy()).unwrap_or_default();
        *place = match &*text {
            "True" => true.into(),
            "False" => false.into(),
            text => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
        };
    }

    /// The words that clap reads. With `=`, no flag can take the model for one more value.
    pub(super) fn words(&self) -> Vec<OsString> {
        let with = |value: &OsString| [format!("--{}=", self.name).as_ref(), &**value].join(OsStr::new(""));
        match &self.values[..] {
            [] => vec![format!("--{}", self.name).into()],
            values => values.iter().map(with).collect(),
        }
    }
}

/// Names the flag, and not its value, which may be a secret.
impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{} in {file}", self.name),
            None if ONE_DASH.contains(&self.flag()) => write!(f, "-{}", self.name),
            None => write!(f, "--{}", self.name),
        }
    }
}

/// Whether a word starts a flag. A negative number does not, nor does text such as "- be brief".
pub(super) fn is_flag(word: &OsStr) -> bool {
    matches!(word.as_bytes(), [b'-', b'-' | b'a'..=b'z' | b'A'..=b'Z', ..])
}
