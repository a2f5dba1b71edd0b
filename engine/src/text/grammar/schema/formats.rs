//! The formats of JSON Schema, pydantic and zod, as patterns. Where readers differ, a pattern has only
//! the forms that all of them take: no leap second, no year 0, no lower-case `t`.

use std::collections::HashMap;
use std::sync::LazyLock;

/// These say how a string is used or shown, and any string meets them.
pub(super) const NOTES: [&str; 7] =
    ["binary", "directory-path", "file-path", "password", "path", "textarea", "unknown"];

pub(super) fn pattern(format: &str) -> Option<&'static str> {
    static PATTERNS: LazyLock<HashMap<String, String>> = LazyLock::new(patterns);
    PATTERNS.get(format).map(String::as_str)
}

fn patterns() -> HashMap<String, String> {
    let by_four = "(0[48]|[2468][048]|[13579][26])";
    let days = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let date = format!(r"(?!0000)(\d{{4}}-({days})|(\d\d{by_four}|{by_four}00)-02-29)");
    let time = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
    let clock = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    let duration = format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({clock})?|{clock}|\d+W)");

    let octet = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    let ipv4 = format!(r"{octet}(\.{octet}){{3}}");
    let group = "[0-9a-fA-F]{1,4}";
    let groups = |count: String| format!("{group}(:{group}){{{count}}}");
    let shortened = (0..8).map(|before: usize| {
        let head = before.checked_sub(1).map(|more| groups(more.to_string())).unwrap_or_default();
        let tail = 6_usize.checked_sub(before).map(|more| format!("({})?", groups(format!("0,{more}"))));
        format!("{head}::{}", tail.unwrap_or_default())
    });
    let ipv6 = format!("({}|{})", groups("7".into()), shortened.collect::<Vec<_>>().join("|"));
    let ipv4_range = format!(r"{ipv4}(/(3[0-2]|[12]?\d))?");
    let ipv6_range = format!(r"{ipv6}(/(12[0-8]|1[01]\d|[1-9]?\d))?");

    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let hostname = format!(r"(?=[a-zA-Z0-9.-]{{1,253}}$){label}(\.{label})*");
    let word = r"[\w!#$%&'*+/=?^`{|}~-]+";
    let email = format!(r"{word}(\.{word})*@({label}\.)+[a-zA-Z]{{2,63}}");

    let character = |more| format!(r"([\w.~!$&'()*+,;={more}-]|%[0-9a-fA-F]{{2}})");
    let (segment, query) = (character(":@"), character(":@/?"));
    let host = format!(r"({}*@)?(\[{ipv6}\]|{}*)(:\d*)?", character(":"), character(""));
    let path = format!("(/{segment}*)*");
    let located = |first: &str| {
        format!(r"(//{host}{path}|/({segment}+{path})?|{first}+{path})?(\?{query}*)?(#{query}*)?")
    };
    let uri = format!("[a-zA-Z][a-zA-Z0-9+.-]*:{}", located(&segment));
    let reference = format!("{uri}|{}", located(&character("@")));

    let hex = "[0-9a-fA-F]";
    let uuid = |version: &str, variant: &str| {
        format!("{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-{variant}{hex}{{3}}-{hex}{{12}}")
    };
    let base64 = |digit, pad| {
        format!("({digit}{{4}})*({digit}[AQgw]({pad}{pad})|{digit}{{2}}[AEIMQUYcgkosw048]{pad})?")
    };
    let pointer = "(/([^/~]|~[01])*)*";

    let formats: Vec<(&[&str], String)> = vec![
        (&["date"], date.clone()),
        (&["time"], time.into()),
        (&["date-time"], format!("{date}T{time}")),
        (&["duration"], duration),
        (&["ipv4"], ipv4.clone()),
        (&["ipv6"], ipv6.clone()),
        (&["ipvanyaddress"], format!("{ipv4}|{ipv6}")),
        (&["ipv4interface", "ipv4network"], ipv4_range.clone()),
        (&["ipv6interface", "ipv6network"], ipv6_range.clone()),
        (&["ipvanyinterface", "ipvanynetwork"], format!("{ipv4_range}|{ipv6_range}")),
        (&["hostname", "idn-hostname"], hostname),
        (&["email", "idn-email"], email.clone()),
        (&["name-email"], format!(r"{email}|\w+( \w+)* <{email}>")),
        (&["uri", "iri", "url", "multi-host-uri"], uri),
        (&["uri-reference", "iri-reference"], reference),
        (&["uuid"], uuid(hex, hex)),
        (&["base64", "byte"], base64("[A-Za-z0-9+/]", "=")),
        (&["base64url"], base64(r"[\w-]", "=?")),
        (&["jwt"], r"eyJ[\w-]+\.[\w-]+\.[\w-]*".into()),
        (&["fraction"], r"-?\d+(/[1-9]\d*|\.\d+)?".into()),
        (&["json-pointer"], pointer.into()),
        (&["relative-json-pointer"], format!(r"(0|[1-9]\d*)(#|{pointer})")),
    ];
    let named = formats
        .iter()
        .flat_map(|(names, regex)| names.iter().map(|name| ((*name).to_owned(), regex.clone())));
    let versions = (1..=8).map(|version| (format!("uuid{version}"), uuid(&version.to_string(), "[89abAB]")));
    named.chain(versions).map(|(name, regex)| (name, format!("^({regex})$"))).collect()
}
