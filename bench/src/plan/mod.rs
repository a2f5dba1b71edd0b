//! What a model can do on some hardware: whether it fits, its floors, what would help, and how a load would go.

mod absent;
mod advice;
mod calibration;
mod prediction;
mod report;
mod rig;
mod roofline;

use everyarch_backend_api::{Backend, Error, ErrorKind, Program, Result};
use everyarch_engine::{Checkpoint, Cost, EngineOptions};

use self::absent::AbsentCards;
use self::prediction::Prediction;
pub use self::report::Report;
use self::rig::Rig;
pub use self::roofline::Efficiencies;
pub use crate::datasheet::Card;
use crate::latency::Workload;
use crate::rates::Rates;
use crate::setup::is_emulated;
use crate::workloads::{Arrival, Load};

/// The most tokens in a load that is predicted, which takes some seconds.
const MAX_LOAD_TOKENS: usize = 1 << 26;

/// What to plan for.
pub enum Hardware {
    /// Cards that are known by their datasheet.
    Absent {
        /// Their model.
        card: Card,
        /// How many there are.
        ranks: usize,
    },
    /// A device here, which can be measured.
    Present(Box<dyn Backend>),
}

/// What to plan.
pub struct Question<'a> {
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

impl Question<'_> {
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

/// Answers the question. To predict a load on a device that is here, it first runs the model there with
/// random weights, for some seconds.
pub fn run(question: &Question<'_>, hardware: Hardware) -> Result<Report> {
    let &Question { checkpoint, options, load, .. } = question;
    Workload::new(load.input.max(), load.output.max(), 1).check_model(checkpoint, options)?;
    let arrivals = question.arrivals()?;

    let (backend, absent): (Box<dyn Backend>, _) = match hardware {
        Hardware::Absent { card, ranks } => (Box::new(AbsentCards::new(&card, ranks)), Some(card)),
        Hardware::Present(backend) => (backend, None),
    };
    let rates = |program: &Program| match &absent {
        Some(card) => Ok(Rates::of_card(card)),
        None => Rates::of(backend.info(), || backend.peaks_for(program)),
    };
    let card = absent.as_ref().or_else(|| Card::installed(&backend.info().name));
    let link = card.map(|card| card.link(question.link, backend.ranks())).transpose()?.flatten();
    let rig = Rig::new(question, &arrivals, &*backend, options, rates, link)?;
    let advice = advice::weigh(&rig, &*backend, absent.as_ref());

    let device = backend.info().clone();
    let (speeds, prediction) = match rig.limits() {
        // An emulator's time says nothing about its card.
        Ok(limits) if question.predicts && absent.is_none() && !is_emulated(&device) => {
            let cost = calibration::measure(question, backend)?;
            let speeds = rig.speeds_by(|amount| amount.steps * cost.seconds(&amount.step()));
            (
                speeds,
                Some(
                    Prediction::new(&load, &arrivals, &rig.sizing.programs[0], limits, options, &cost)?
                        .calibrated(),
                ),
            )
        }
        _ => (rig.speeds(), rig.prediction()?),
    };
    Ok(Report::new(&rig, &device, advice, speeds, prediction))
}
