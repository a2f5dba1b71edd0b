//! Untrusted text: users' files, and other servers' replies.

use std::fs::File;
use std::io;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use everyarch_backend_api::{Error, ErrorKind, Result};

/// A file in UTF-8, or in UTF-16 with a byte order mark, as PowerShell's `>` writes it.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let decode = |file| DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    File::open(path).map(decode).and_then(io::read_to_string).map_err(|error| {
        let help =
            if error.kind() == io::ErrorKind::InvalidData { "save it as UTF-8" } else { "check the path" };
        Error::new(ErrorKind::Invalid, format!("cannot read {}: {error}", path.display())).help(help)
    })
}

/// One line, with nothing in it that a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
