//! What a model can do on some hardware: whether it fits, its floors, what would help, and how a load would go.

mod advice;
mod calibration;
mod cards;
mod deployment;
mod prediction;
mod report;
mod roofline;

use everyarch_backend_api::{Backend, Error, ErrorKind, Program, Result};
use everyarch_engine::cost::{Card, Rates, is_emulated};
use everyarch_engine::{Checkpoint, EngineOptions};

pub use self::cards::find_card;
use self::cards::find_link;
use self::deployment::Deployment;
pub use self::report::Report;
pub use self::roofline::Efficiencies;
use crate::latency::Workload;
use crate::workloads::{Arrival, Load};

/// The most tokens in a load that is predicted, which takes some seconds.
const MAX_LOAD_TOKENS: usize = 1 << 26;

/// Gives a backend that can size a model on some number of these cards, but has no driver to run it.
pub type Describe = fn(&Card, usize) -> Result<Box<dyn Backend>>;

/// What to plan for.
pub enum Hardware {
    /// Cards that are known by their datasheet.
    Datasheet {
        /// Their model.
        card: Card,
        /// How many there are.
        ranks: usize,
        /// Their backend.
        describe: Describe,
    },
    /// A device here, which can be measured.
    Present(Box<dyn Backend>),
}

/// What to plan.
pub struct Scenario<'a> {
    /// The model. Its weights are not read.
    pub checkpoint: &'a Checkpoint,
    /// How it would be served.
    pub options: &'a EngineOptions,
    /// The name of the link between the cards, if it is not their best.
    pub link: Option<&'a str>,
    /// The requests. The floors are for their mean lengths.
    pub load: Load,
    /// Whether to run the load on virtual time.
    pub predicts: bool,
    /// What predictions assume of a device that is not measured.
    pub efficiencies: Efficiencies,
}

impl Scenario<'_> {
    /// The longest request.
    fn longest(&self) -> usize {
        self.load.input.max() + self.load.output.max()
    }

    /// The requests to predict, or else one that stands for all.
    fn arrivals(&self) -> Result<Vec<Arrival>> {
        let mut load = self.load;
        if !self.predicts {
            load.num_prompts = 1;
        } else if load.num_prompts.saturating_mul(self.longest()) > MAX_LOAD_TOKENS {
            let (count, longest) = (load.num_prompts, self.longest());
            let message =
                format!("{count} requests of {longest} tokens are more than {MAX_LOAD_TOKENS} tokens");
            return Err(Error::new(ErrorKind::Invalid, message).help("lower --num-prompts"));
        }
        Ok(load.arrivals(self.options.seed.unwrap_or(0)))
    }
}

/// Plans the scenario. To predict a load on a device that is here, it first runs the model there with
/// random weights, for some seconds.
pub fn run(scenario: &Scenario<'_>, hardware: Hardware) -> Result<Report> {
    let &Scenario { checkpoint, options, load, .. } = scenario;
    Workload::new(load.input.max(), load.output.max(), 1).check_model(checkpoint, options)?;
    let arrivals = scenario.arrivals()?;

    let (backend, datasheet): (Box<dyn Backend>, _) = match hardware {
        Hardware::Datasheet { card, ranks, describe } => (describe(&card, ranks)?, Some((card, describe))),
        Hardware::Present(backend) => (backend, None),
    };
    let rates = |program: &Program| match &datasheet {
        Some((card, _)) => Ok(Rates::of_card(card)),
        None => Rates::of(backend.info(), || backend.peaks_for(program)),
    };
    let card = datasheet.as_ref().map(|(card, _)| card).or_else(|| Card::installed(&backend.info().name));
    let link = card.map(|card| find_link(card, scenario.link, backend.ranks())).transpose()?.flatten();
    let deployment = Deployment::new(scenario, &arrivals, &*backend, options, rates, link)?;
    let advice = advice::suggest(&deployment, &*backend, datasheet.as_ref());

    let device = backend.info().clone();
    let (speeds, prediction) = match deployment.limits() {
        // An emulator's time says nothing about its card.
        Ok(_) if scenario.predicts && datasheet.is_none() && !is_emulated(&device) => {
            let cost = calibration::measure(scenario, backend)?;
            (deployment.speeds_by(&cost), Some(deployment.prediction_by(&cost)?.calibrated()))
        }
        _ => (deployment.speeds(), deployment.prediction()?),
    };
    Ok(Report::new(&deployment, &device, advice, speeds, prediction))
}
