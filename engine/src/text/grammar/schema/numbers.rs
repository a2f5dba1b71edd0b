//! Numeric keywords as languages of decimal digits, so that nothing is rounded.

use std::collections::HashMap;

use serde_json::Number;

use super::shape::Scalar;
use crate::text::grammar::lexemes::{EMPTY_TEXT, Lexeme, Lexemes, NOTHING};

const MAGNITUDE: &str = r"(0|[1-9][0-9]*)(\.[0-9]+)?";
const FRACTION: &str = r"(\.[0-9]+)?";
/// Decimals of up to this many digits are all different doubles.
const EXACT_DIGITS: usize = 15;
/// From here on, a double is further than 1 from the next.
const SPARSE: f64 = (1u64 << 53) as f64;
/// A multiple has at most as many digits before its point as a 64-bit integer.
const PLACES: i32 = 20;
/// Enough for 97 and 1024. With more, the lexer can take too long to find a multiple within bounds.
const MAX_REMAINDERS: usize = 2000;

/// The ways to write a number. One that is constrained has no exponent, and no sign if it is zero.
pub(super) fn spellings(is_free: bool, is_sharp: bool, lexemes: &mut Lexemes) -> Lexeme {
    if is_free {
        return lexemes.own(&format!("-?{MAGNITUDE}([eE][+-]?[0-9]+)?"));
    }
    let rest = EXACT_DIGITS - 1;
    let fractions = if is_sharp {
        let mixed = (0..rest).map(|more| format!(r"[1-9][0-9]{{{more}}}\.[0-9]{{1,{}}}", rest - more));
        format!(r"0\.0{{0,30}}[1-9][0-9]{{0,{rest}}}|{}", mixed.collect::<Vec<_>>().join("|"))
    } else {
        format!(r"0\.0*[1-9][0-9]*|[1-9][0-9]{{0,{rest}}}\.[0-9]+")
    };
    lexemes.own(&format!(r"0(\.0{{1,30}})?|-?([1-9][0-9]*|{fractions})"))
}

/// Without an exponent, and with no zeros at the end of a fraction.
fn text(number: &Number) -> String {
    match number.as_f64() {
        // Adding zero drops the sign of -0.
        Some(double) if number.is_f64() => (double + 0.0).to_string(),
        _ => number.to_string(),
    }
}

/// The text of a number that a reply must repeat.
pub(super) fn exact_text(number: &Number) -> Result<String, String> {
    match number.as_f64().filter(|_| number.is_f64()) {
        Some(double) if double.abs() >= -(i64::MIN as f64) => {
            Err(format!("{number} is beyond 64 bits, so its digits may be lost; use a string"))
        }
        Some(double) if double.abs() >= SPARSE => Ok((double as i64).to_string()),
        _ => Ok(text(number)),
    }
}

/// The integers, or the other numbers.
pub(super) fn integers(holds: bool, lexemes: &mut Lexemes) -> Scalar {
    if holds {
        Scalar { within: vec![lexemes.own("-?[0-9]+")], ..Scalar::default() }
    } else {
        Scalar { without: vec![lexemes.own(r"-?[0-9]+(\.0+)?")], is_sharp: true, ..Scalar::default() }
    }
}

pub(super) fn equal(text: &str, lexemes: &mut Lexemes) -> Lexeme {
    let zeros = if text.contains('.') { "0*" } else { r"(\.0+)?" };
    lexemes.own(&(regex_syntax::escape(text) + zeros))
}

/// The numbers on one side of `bound`.
pub(super) fn bounded(bound: &Number, is_lower: bool, is_exclusive: bool, lexemes: &mut Lexemes) -> Scalar {
    let (bound, is_exclusive) = match bound.as_f64().filter(|double| bound.is_f64() && double.abs() >= SPARSE)
    {
        // The digits that were written are lost, but the next double inwards is within them.
        Some(double) => {
            let inner = if is_lower { double.next_up() } else { double.next_down() };
            (inner.clamp(f64::MIN, f64::MAX).to_string(), inner.is_infinite())
        }
        None => (text(bound), is_exclusive),
    };
    let mut higher = above(&bound, lexemes);
    if is_lower != is_exclusive {
        let same = equal(&bound, lexemes);
        higher = lexemes.any_of(&[higher, same]);
    }
    let mut rule = Scalar { is_sharp: is_exclusive, ..Scalar::default() };
    if is_lower { &mut rule.within } else { &mut rule.without }.push(higher);
    rule
}

fn above(bound: &str, lexemes: &mut Lexemes) -> Lexeme {
    let magnitudes = lexemes.own(MAGNITUDE);
    if let Some(magnitude) = bound.strip_prefix('-') {
        let further = [above(magnitude, lexemes), equal(magnitude, lexemes)];
        let nearer = [lexemes.own("-"), lexemes.all_of(&[magnitudes], &further)];
        let negative = lexemes.sequence(&nearer);
        return lexemes.any_of(&[magnitudes, negative]);
    }
    let (whole, fraction) = bound.split_once('.').unwrap_or((bound, ""));
    let mut options = vec![
        format!("[1-9][0-9]{{{},}}{FRACTION}", whole.len()),
        format!(r"{whole}\.{fraction}0*[1-9][0-9]*"),
    ];
    let higher_digits = |digits: &'_ str, skipped: usize| -> Vec<(usize, String)> {
        let places = digits.bytes().enumerate().skip(skipped).filter(|(_, digit)| *digit < b'9');
        places.map(|(at, digit)| (at, format!("{}[{}-9]", &digits[..at], char::from(digit + 1)))).collect()
    };
    // The ends of the range of doubles have hundreds of zeros, which get one option together.
    let (head, zeros) = whole.split_at(whole.trim_end_matches('0').len().max(1));
    for (at, start) in higher_digits(head, 0) {
        options.push(format!("{start}[0-9]{{{}}}{FRACTION}", whole.len() - at - 1));
    }
    let leading = fraction.len() - fraction.trim_start_matches('0').len();
    options.extend((leading > 0).then(|| format!(r"{whole}\.0{{0,{}}}[1-9][0-9]*", leading - 1)));
    for (_, start) in higher_digits(fraction, leading) {
        options.push(format!(r"{whole}\.{start}[0-9]*"));
    }
    let ending = |digit| format!("{head}{digit}{{{}}}{FRACTION}", zeros.len());
    let (any_ending, zero_ending) = (lexemes.own(&ending("[0-9]")), lexemes.own(&ending("0")));
    let parts = [lexemes.own(&options.join("|")), lexemes.all_of(&[any_ending], &[zero_ending])];
    lexemes.any_of(&parts)
}

/// The multiples of `step`, which is positive, or the other numbers.
pub(super) fn multiples(step: &Number, holds: bool, lexemes: &mut Lexemes) -> Result<Scalar, String> {
    let too_complex = || format!("{step} has too large a factor");
    let step = text(step);
    let (whole, fraction) = step.split_once('.').unwrap_or((&step, ""));
    let digits = format!("{whole}{fraction}");
    let significant = digits.trim_end_matches('0');
    let unit = whole.len() as i32 - significant.len() as i32;
    let coefficient: u32 = significant.parse().map_err(|_| too_complex())?;

    let mut parts = Vec::new();
    for divisor in prime_powers(coefficient.into()) {
        let mut remainders = Remainders { divisor, unit, known: HashMap::new(), lexemes };
        let lengths: Option<Vec<_>> = (0..PLACES).map(|place| remainders.digits(place, 0)).collect();
        let unsigned = lexemes.any_of(&lengths.ok_or_else(too_complex)?);
        let sign = lexemes.own("-?");
        parts.push(lexemes.sequence(&[sign, unsigned]));
    }
    let mut rule = Scalar { is_sharp: true, ..Scalar::default() };
    if holds {
        rule.within = parts;
    } else {
        rule.within.push(lexemes.own(&format!("-?[0-9]{{1,{PLACES}}}{FRACTION}")));
        rule.without.push(lexemes.all_of(&parts, &[]));
    }
    Ok(rule)
}

/// Factors with nothing in common, so that a multiple of each is a multiple of `number`.
fn prime_powers(mut number: u64) -> Vec<u64> {
    let (mut powers, mut prime) = (Vec::new(), 2);
    while prime * prime <= number {
        let mut power = 1;
        while number.is_multiple_of(prime) {
            (number, power) = (number / prime, power * prime);
        }
        powers.extend((power > 1).then_some(power));
        prime += 1;
    }
    powers.extend((number > 1 || powers.is_empty()).then_some(number));
    powers
}

/// The multiples of `divisor` times ten to the power of `unit`.
struct Remainders<'l> {
    divisor: u64,
    unit: i32,
    known: HashMap<(i32, u64), Lexeme>,
    lexemes: &'l mut Lexemes,
}

impl Remainders<'_> {
    /// The digits from the one at ten to the power of `place` on, after others that leave `remainder`.
    fn digits(&mut self, place: i32, remainder: u64) -> Option<Lexeme> {
        if let Some(&known) = self.known.get(&(place, remainder)) {
            return Some(known);
        }
        if self.known.len() > MAX_REMAINDERS {
            return None;
        }
        if place < self.unit.min(0) {
            return Some(if remainder == 0 { self.lexemes.own("0+") } else { NOTHING });
        }
        let weight = (self.unit..place).fold(1, |weight, _| weight * 10 % self.divisor);
        let mut options = Vec::new();
        for digit in 0..if place < self.unit { 1 } else { 10 } {
            let remainder = (remainder + digit * weight) % self.divisor;
            let mut rest = self.digits(place - 1, remainder)?;
            if place == 0 {
                let point = self.lexemes.own(r"\.");
                rest = self.lexemes.sequence(&[point, rest]);
            }
            if place <= 0 && remainder == 0 {
                rest = self.lexemes.any_of(&[rest, EMPTY_TEXT]);
            }
            let digit = self.lexemes.own(&digit.to_string());
            options.push(self.lexemes.sequence(&[digit, rest]));
        }
        let lexeme = self.lexemes.any_of(&options);
        self.known.insert((place, remainder), lexeme);
        Some(lexeme)
    }
}
