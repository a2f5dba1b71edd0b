//! A comparison in words: the verdict first, then the evidence.

use std::fmt;

use super::noise::{Change, Verdict};
use super::ops::{Attribution, Op};
use super::{Comparison, Failures, Row};

fn percent(ratio: f64) -> String {
    if ratio < 100.0 { format!("{:+.1}%", 100.0 * (ratio - 1.0)) } else { "100x+".into() }
}

impl Comparison {
    fn named(&self, verdict: Verdict) -> Vec<&str> {
        let rows = self.measures.iter().filter(|row| row.verdict == verdict);
        rows.map(|row| row.name.trim_end_matches(" (ms)")).collect()
    }

    fn write_verdict(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut worse, better) = (self.named(Verdict::Worse), self.named(Verdict::Better));
        if self.failed_requests.as_ref().is_some_and(|failed| failed.regression) {
            worse.insert(0, "failed requests");
        }
        match (worse.join("; ").as_str(), better.join("; ").as_str()) {
            ("", "") => {
                writeln!(f, "No regression: no significant difference is larger than {}%.", self.bar())
            }
            ("", better) => writeln!(f, "No regression. Better: {better}."),
            (worse, _) => writeln!(f, "REGRESSION: {worse}."),
        }
    }

    /// The threshold, in per cent.
    fn bar(&self) -> f32 {
        (100.0 * self.threshold) as f32
    }

    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.measures.iter().map(|row| row.name.chars().count()).fold(16, usize::max).min(60);
        writeln!(f, "\n{:width$}{:>12}{:>12}{:>10}{:>21}", "", "old", "new", "change", "95% interval")?;
        for Row { name, change: Change { old, new, interval }, verdict } in &self.measures {
            let bounds = interval
                .map_or("unknown".into(), |[low, high]| format!("{} to {}", percent(low), percent(high)));
            let verdict = match verdict {
                Verdict::Worse => "worse",
                Verdict::Better => "better",
                Verdict::Small => "may be under the threshold",
                Verdict::Noise => "within the noise",
            };
            writeln!(
                f,
                "{name:width$}{old:>12.3}{new:>12.3}{:>10}{bounds:>21}  {verdict}",
                percent(new / old)
            )?;
        }
        if let Some(Failures { old, new, regression }) = self.failed_requests {
            let verdict = if regression { format!("{:33}worse", "") } else { String::new() };
            writeln!(f, "{:width$}{old:>12}{new:>12}{verdict}", "failed requests")?;
        }
        let rows = || self.measures.iter();
        if rows().any(|row| row.change.interval.is_none()) {
            writeln!(
                f,
                "With one sample the noise is unknown, and the threshold of {}% alone decides.",
                self.bar()
            )?;
        }
        let is_wide = |[low, high]: [f64; 2]| high / low > (1.0 + self.threshold).powi(2);
        if rows().any(|row| !row.verdict.is_change() && row.change.interval.is_some_and(is_wide)) {
            let more = if self.benchmark == "serve" { "--num-prompts" } else { "--num-iters" };
            writeln!(
                f,
                "This much noise could hide a change of {}%: raise {more}, or use a quieter machine.",
                self.bar()
            )?;
        }
        Ok(())
    }

    fn write_ops(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.measures.iter().any(|row| row.verdict.is_change()) {
            return Ok(());
        }
        if self.steps.is_empty() {
            return writeln!(
                f,
                "\nThere are no times by op to compare. To get them, run both with --profile against everyarch."
            );
        }
        let changed: Vec<_> = self.steps.iter().filter(|step| step.verdict.is_change()).collect();
        if changed.is_empty() {
            return writeln!(
                f,
                "\nNo step's ops changed beyond the noise: look at the host and the scheduler."
            );
        }
        for Attribution { name, change: Change { old, new, .. }, ops, .. } in changed {
            writeln!(f, "\n{name}: {old:.3} -> {new:.3} ms ({})", percent(new / old))?;
            for Op { name, old, new, share } in ops {
                let [old, new] = [old, new].map(|ms| ms.map_or("none".into(), |ms| format!("{ms:.3}")));
                writeln!(f, "  {:>4.0}% of the change  {name}: {old} -> {new} ms", 100.0 * share)?;
            }
            if ops.is_empty() {
                writeln!(f, "  no single op stands out")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_verdict(f)?;
        self.write_table(f)?;
        self.write_ops(f)?;
        writeln!(
            f,
            "\n{}",
            if self.differences.is_empty() { "No setting differs." } else { "What else differs:" }
        )?;
        self.differences.iter().try_for_each(|difference| writeln!(f, "  {difference}"))?;
        self.cautions.iter().try_for_each(|caution| writeln!(f, "\nWARNING, {caution}"))
    }
}
