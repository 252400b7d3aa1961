//! Measuring at one size and at ten times that size.

use std::collections::HashMap;

use crate::figure::{Figure, Target};
use crate::report::Sheet;

const FACTOR: usize = 10;

/// Records the figures of one size.
pub(super) struct Scale<'a, 'b> {
    pub(super) size: usize,
    things: &'a str,
    sheet: &'a mut Sheet<'b>,
    /// What each figure was at the smaller size, less its floor.
    smaller: HashMap<String, f64>,
}

/// Calls `measure` for `size` things, and then for ten times as many.
pub(super) fn compare(
    sheet: &mut Sheet<'_>,
    (size, things): (usize, &str),
    measure: impl Fn(&mut Scale<'_, '_>),
) {
    let mut scale = Scale { size, things, sheet, smaller: HashMap::new() };
    measure(&mut scale);
    scale.size *= FACTOR;
    measure(&mut scale);
}

impl Scale<'_, '_> {
    /// Records a figure that may grow no faster than the size. Its floor is not the agent's doing,
    /// so only what is above that is compared.
    pub(super) fn record_growing(&mut self, mut figure: Figure) {
        let own = figure.value - figure.floor.unwrap_or_default();
        if let Some(smaller) = self.smaller.insert(figure.name.clone(), own) {
            let target = if figure.floor.is_some() { Target::OverFloor } else { Target::AtMost };
            figure = figure.target(target(smaller * FACTOR as f64));
        }
        self.record(figure);
    }

    pub(super) fn record(&mut self, mut figure: Figure) {
        figure.name = format!("{}, {} {}", figure.name, self.size, self.things);
        self.sheet.record(figure);
    }
}
