//! How much of the matrix work that Linear issues is useful, for each workload on its own card, at every size of step.
//! The counts come from the launch planner, with the default kernels. No kernel runs, and nothing here is a time.
//!
//! The audit fails if a step that arithmetic bounds is too wasteful, or if one more row costs too much.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use everyarch_backend_api::ops::Linear;
use everyarch_backend_api::{Op, Program, Rows, Settings, Work};
use everyarch_backend_gpu::{Card, linear_work};
use everyarch_engine::EngineOptions;
use everyarch_engine::cost::Card as Datasheet;
use serde_json::Value;

use crate::rig::{self, in_repository};

const HEADING: &str = "workload\tcard\tbound_from\tleast_useful\tat_rows\tmean_useful\tleast_in_a_product\tlargest_jump\tat_rows";
const MOST_ROWS: usize = 2048;
const LEAST_USEFUL: f64 = 0.75;
/// Tiles grow by 16 rows, so the step from 48 to 49 may cost a third more.
const MOST_JUMP: f64 = 1.4;

/// The products that every row of a step goes through, together.
#[derive(Clone, Copy, Default)]
struct Step {
    rows: usize,
    /// In seconds at the datasheet's rates: the useful arithmetic, the issued arithmetic, and the memory traffic.
    useful: f64,
    issued: f64,
    traffic: f64,
    /// The arithmetic less the traffic of any experts, which are among the matmuls that decide what bounds the step.
    experts_excess: f64,
    /// The sum of each product's issued arithmetic or traffic, whichever is longer.
    roofline: f64,
    /// The least useful share among the products that arithmetic bounds.
    least_share: f64,
}

impl Step {
    fn share(&self) -> f64 {
        self.useful / self.issued
    }
}

fn card_of(datasheet: &Datasheet) -> Result<Card> {
    let usual = match datasheet.backend.as_str() {
        "cuda" => everyarch_backend_cuda::planned_card(),
        "sm75" => everyarch_backend_sm75::planned_card(),
        "rocm" => everyarch_backend_rocm::planned_card(),
        other => anyhow::bail!("{other} is no GPU backend"),
    };
    Ok(Card {
        multiprocessors: datasheet.multiprocessors.map_or(usual.multiprocessors, usize::from),
        ..usual
    })
}

/// One op of each shape, and how many there are. The output head is left out, since few rows reach it.
fn products(program: &Program) -> Vec<(Linear, f64)> {
    let mut shapes = BTreeMap::new();
    for op in program.ops() {
        if let &Op::Linear(op) = op
            && program.shape(op.out).rows == Rows::Tokens
        {
            let weight = program.weight(op.weight);
            let shape =
                (weight.rows, weight.columns, weight.stored_bytes(program.dtype()), op.epilogue.gated);
            shapes.entry(shape).or_insert((op, 0.0)).1 += 1.0;
        }
    }
    shapes.into_values().collect()
}

fn steps(workload: &Value, datasheet: &Datasheet) -> Result<Vec<Step>> {
    let (card, ranks) = (card_of(datasheet)?, workload["ranks"].as_u64().context("no ranks")? as usize);
    let checkpoint = rig::dummy(&workload["config"])?;
    let program = &checkpoint.programs(card.info.dtypes[0], ranks, &EngineOptions::default())?[0];
    let (rate, bandwidth) = (datasheet.tflops * 1e12, datasheet.gb_per_second * 1e9);
    let products = products(program);
    let step_of = |rows| {
        let mut step = Step { rows, least_share: 1.0, ..Step::default() };
        let size = Work::sequence(0, rows, 1, None);
        for op in program.ops().iter().filter(|op| matches!(op, Op::Experts(_))) {
            let cost = op.cost(program, &size);
            step.experts_excess += cost.operations / rate - cost.bytes() / bandwidth;
        }
        for &(op, count) in &products {
            let work = linear_work(&card, program, op, rows, Settings::default())?;
            let bytes = Op::Linear(op).cost(program, &size).bytes();
            let (useful, issued, traffic) = (work.useful / rate, work.issued / rate, bytes / bandwidth);
            step.useful += count * useful;
            step.issued += count * issued;
            step.traffic += count * traffic;
            step.roofline += count * issued.max(traffic);
            if useful >= traffic {
                step.least_share = step.least_share.min(useful / issued);
            }
        }
        Ok(step)
    };
    (1..=MOST_ROWS).map(step_of).collect()
}

/// The figures of a row of the table, and whether they are within the limits.
fn judge(steps: &[Step]) -> Result<(String, bool)> {
    let bound = Vec::from_iter(steps.iter().filter(|step| step.useful + step.experts_excess >= step.traffic));
    let worst =
        bound.iter().min_by(|a, b| a.share().total_cmp(&b.share())).context("arithmetic bounds no step")?;
    let jumps = steps.windows(2).map(|pair| (pair[1].roofline / pair[0].roofline, pair[1].rows));
    let (jump, jump_rows) = jumps.max_by(|a, b| a.0.total_cmp(&b.0)).context("there is only one step")?;
    let figures = format!(
        "{}\t{:.1}%\t{}\t{:.1}%\t{:.1}%\t{jump:.2}\t{jump_rows}",
        bound[0].rows,
        100.0 * worst.share(),
        worst.rows,
        100.0 * bound.iter().map(|step| step.share()).sum::<f64>() / bound.len() as f64,
        100.0 * steps.iter().map(|step| step.least_share).fold(1.0, f64::min),
    );
    Ok((figures, worst.share() >= LEAST_USEFUL && jump <= MOST_JUMP))
}

pub(crate) fn audit() -> Result<()> {
    let workloads: Vec<Value> =
        serde_json::from_slice(&fs::read(in_repository("bench/src/workloads.json"))?)?;
    let mut failed = vec![];
    println!("{HEADING}");
    for workload in &workloads {
        let name = workload["name"].as_str().context("a workload has no name")?;
        let datasheet = Datasheet::built_in().iter().find(|card| workload["card"] == card.name.as_str());
        let datasheet = datasheet.with_context(|| format!("{name} has an unknown card"))?;
        let (figures, passes) = judge(&steps(workload, datasheet)?)?;
        println!("{name}\t{}\t{figures}", datasheet.name);
        failed.extend((!passes).then_some(name));
    }
    ensure!(
        failed.is_empty(),
        "on {}, under {}% of the matrix work is useful, or one row costs over {MOST_JUMP} times as much",
        failed.join(", "),
        100.0 * LEAST_USEFUL,
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With tiles of one height, and traffic that takes as long as the arithmetic of `ridge` rows.
    fn step(height: usize, ridge: f64, rows: usize) -> Step {
        let issued = rows.next_multiple_of(height) as f64;
        Step {
            rows,
            useful: rows as f64,
            issued,
            traffic: ridge,
            roofline: issued.max(ridge),
            least_share: 1.0,
            experts_excess: 0.0,
        }
    }

    fn passes(height: usize, ridge: f64) -> bool {
        judge(&Vec::from_iter((1..=MOST_ROWS).map(|rows| step(height, ridge, rows)))).unwrap().1
    }

    #[test]
    fn padding_and_jumps_fail_only_where_arithmetic_is_the_bound() {
        assert!(passes(16, 45.0) && passes(128, 400.0));
        // The jump to 384 is small enough, but 280 rows use only 73% of it.
        assert!(!passes(128, 280.0));
        // From 193 rows on 75% is useful, but the 129th takes the step from 180 to 256.
        let late =
            |rows| Step { useful: if rows < 193 { 1.0 } else { rows as f64 }, ..step(128, 180.0, rows) };
        assert!(!judge(&Vec::from_iter((1..=256).map(late))).unwrap().1);
    }
}
