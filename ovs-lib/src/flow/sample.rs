//! The action that reports packets to an IPFIX collector.

use super::{Action, OfPort};

/// The arguments of `sample(...)`. Start from the default, which samples nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Sample {
    /// How many packets out of 65,535 are sampled.
    pub probability: u16,
    /// The `id` of a `Flow_Sample_Collector_Set` row.
    pub collector_set: u32,
    /// The observation domain that the collector is told.
    pub observation_domain: u32,
    /// The observation point that the collector is told.
    pub observation_point: u32,
    /// The port whose tunnel is reported.
    pub port: Option<OfPort>,
    /// The direction that the collector is told, if it is not to be inferred.
    pub direction: Option<SampleDirection>,
}

/// Whether a sampled packet is coming in or going out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SampleDirection {
    /// It is coming in.
    Ingress = 1,
    /// It is going out.
    Egress = 2,
}

impl From<Sample> for Action {
    fn from(mut sample: Sample) -> Self {
        sample.port.take_if(|port| *port == OfPort::ANY);
        Self::Sample(Box::new(sample))
    }
}
