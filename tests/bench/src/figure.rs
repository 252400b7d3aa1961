//! One measured value, and what it is held to.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a figure counts. Less is better in every unit but `PerSecond`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    Seconds,
    Mebibytes,
    Count,
    Percent,
    PerSecond,
    /// A multiple of some other measurement.
    Times,
}

impl Unit {
    /// Writes a value of this unit, to about three significant digits.
    pub(crate) fn show(self, value: f64) -> String {
        match self {
            Self::Seconds if value < 0.9995 => format!("{} ms", rounded(value * 1e3)),
            Self::Seconds => format!("{} s", rounded(value)),
            Self::Mebibytes => format!("{} MiB", rounded(value)),
            Self::Count => format!("{value:.0}"),
            Self::Percent => format!("{}%", rounded(value)),
            Self::PerSecond => format!("{}k/s", rounded(value / 1e3)),
            Self::Times => format!("{}x", rounded(value)),
        }
    }
}

fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        99.95.. => 0,
        9.995.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').to_owned() }
}

/// What our agent should reach.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    /// No more than this, in the figure's unit.
    AtMost(f64),
    /// No more than this above the figure's floor.
    OverFloor(f64),
    /// This many times better than upstream, in the same run.
    Ratio(f64),
    /// No more than upstream's in the same run, times one number plus another.
    Near { times: f64, plus: f64 },
    /// A count of broken guarantees. A miss fails any run, as no noise explains it.
    Zero,
}

/// A measurement of one agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub(crate) struct Figure {
    pub(crate) name: String,
    pub(crate) unit: Unit,
    pub(crate) value: f64,
    /// What `value` is the median of, if it was measured more than once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) samples: Vec<f64>,
    /// What the switch or the server needs by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) floor: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) target: Option<Target>,
    /// How many times better than OVN our agent should be, besides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) lead_on_ovn: Option<f64>,
}

impl Figure {
    pub(crate) fn new(name: impl Into<String>, unit: Unit, value: f64) -> Self {
        let (name, samples) = (name.into(), Vec::new());
        Self { name, unit, value, samples, floor: None, target: None, lead_on_ovn: None }
    }

    pub(crate) fn time(name: impl Into<String>, time: Duration) -> Self {
        Self::new(name, Unit::Seconds, time.as_secs_f64())
    }

    /// The median of `times`.
    pub(crate) fn times(name: impl Into<String>, times: &[Duration]) -> Self {
        Self::median(name, Unit::Seconds, times.iter().map(Duration::as_secs_f64).collect())
    }

    /// The median of `samples`.
    #[track_caller]
    pub(crate) fn median(name: impl Into<String>, unit: Unit, samples: Vec<f64>) -> Self {
        let value = middle(samples.clone());
        Self { samples, ..Self::new(name, unit, value) }
    }

    /// How often a guarantee was broken.
    pub(crate) fn violations(name: impl Into<String>, count: u64) -> Self {
        Self::new(name, Unit::Count, count as f64).target(Target::Zero)
    }

    pub(crate) fn floor(self, floor: Duration) -> Self {
        Self { floor: Some(floor.as_secs_f64()), ..self }
    }

    pub(crate) fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub(crate) fn lead_on_ovn(self, times: f64) -> Self {
        Self { lead_on_ovn: Some(times), ..self }
    }

    /// How many times better this is than `rival`.
    pub(crate) fn ratio(&self, rival: &Figure) -> Option<f64> {
        let (larger, smaller) = self.ranked(rival);
        (larger > 0.0 && smaller > 0.0).then(|| larger / smaller)
    }

    /// The two values, with the one first that is larger if this is the better.
    fn ranked(&self, rival: &Figure) -> (f64, f64) {
        match self.unit {
            Unit::PerSecond => (self.value, rival.value),
            _ => (rival.value, self.value),
        }
    }

    fn leads(&self, rival: &Figure, times: f64) -> bool {
        let (larger, smaller) = self.ranked(rival);
        smaller * times <= larger
    }

    /// Whether it reaches those of its targets that there are the means to judge, if any.
    pub(crate) fn is_met(&self, upstream: Option<&Figure>, ovn: Option<&Figure>) -> Option<bool> {
        let leads_ovn = self.lead_on_ovn.zip(ovn).map(|(times, ovn)| self.leads(ovn, times));
        self.reaches_target(upstream).into_iter().chain(leads_ovn).min()
    }

    fn reaches_target(&self, upstream: Option<&Figure>) -> Option<bool> {
        Some(match self.target? {
            Target::AtMost(limit) => self.value <= limit,
            Target::OverFloor(margin) => self.value <= self.floor? + margin,
            Target::Ratio(ratio) => self.leads(upstream?, ratio),
            Target::Near { times, plus } => self.value <= upstream?.value * times + plus,
            Target::Zero => self.value == 0.0,
        })
    }

    pub(crate) fn show_value(&self) -> String {
        self.unit.show(self.value)
    }

    pub(crate) fn show_floor(&self) -> Option<String> {
        self.floor.map(|floor| self.unit.show(floor))
    }

    pub(crate) fn show_target(&self) -> Option<String> {
        let own = self.target.map(|target| match target {
            Target::AtMost(limit) => format!("at most {}", self.unit.show(limit)),
            Target::OverFloor(margin) => format!("floor + {}", self.unit.show(margin)),
            Target::Ratio(ratio) => Unit::Times.show(ratio),
            Target::Near { times, plus } => format!("upstream x {times} + {plus}"),
            Target::Zero => "0".to_owned(),
        });
        let lead = self.lead_on_ovn.map(|lead| format!("{} OVN", Unit::Times.show(lead)));
        own.into_iter().chain(lead).reduce(|own, lead| format!("{own}, {lead}"))
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.show_value())?;
        if self.samples.len() > 1 {
            let [least, most] = [f64::min, f64::max]
                .map(|pick| self.unit.show(self.samples.iter().copied().fold(self.value, pick)));
            write!(f, ", median of {} from {least} to {most}", self.samples.len())?;
        }
        self.show_floor().map_or(Ok(()), |floor| write!(f, ", floor {floor}"))
    }
}

/// The middle one of `times`, or the mean of the middle two.
#[track_caller]
pub(crate) fn median(times: &[Duration]) -> Duration {
    Duration::from_secs_f64(middle(times.iter().map(Duration::as_secs_f64).collect()))
}

#[track_caller]
fn middle(mut values: Vec<f64>) -> f64 {
    assert!(!values.is_empty(), "a median needs a sample");
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    #[test]
    fn a_median_ignores_order_and_outliers() {
        assert_eq!(median(&[ms(900), ms(1), ms(3)]), ms(3));
        assert_eq!(median(&[ms(900), ms(1), ms(3), ms(5)]), ms(4));
    }

    #[test]
    fn values_keep_three_digits() {
        let shown = [0.0, 0.02149, 0.9999, 1.5, 79.04, 100.0].map(|time| Unit::Seconds.show(time));
        assert_eq!(shown, ["0 ms", "21.5 ms", "1 s", "1.5 s", "79 s", "100 s"]);
    }

    #[test]
    fn each_target_can_be_met_and_missed() {
        let upstream = Figure::time("plug", ms(1000));
        let is_met = |millis, target| {
            Figure::time("plug", ms(millis))
                .floor(ms(20))
                .target(target)
                .is_met(Some(&upstream), None)
        };
        for target in [
            Target::Near { times: 0.04, plus: 0.01 },
            Target::AtMost(0.05),
            Target::OverFloor(0.03),
            Target::Ratio(20.0),
        ] {
            assert_eq!((is_met(49, target), is_met(51, target)), (Some(true), Some(false)));
        }
        assert_eq!(upstream.clone().target(Target::Ratio(2.0)).is_met(None, None), None);
    }

    #[test]
    fn a_rate_must_be_high_enough_beside_each_rival_that_was_measured() {
        let rate = |value| Figure::new("connections", Unit::PerSecond, value);
        let ours = rate(100.0).target(Target::Ratio(1.0)).lead_on_ovn(2.0);
        assert_eq!(ours.ratio(&rate(25.0)), Some(4.0));
        assert_eq!(ours.is_met(Some(&rate(99.0)), Some(&rate(49.0))), Some(true));
        assert_eq!(ours.is_met(Some(&rate(99.0)), Some(&rate(51.0))), Some(false));
        assert_eq!(ours.is_met(Some(&rate(101.0)), None), Some(false));
        assert_eq!(ours.is_met(None, Some(&rate(49.0))), Some(true));
    }
}
