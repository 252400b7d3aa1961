//! A picture of a run: for each row, upstream's bar and ours beneath it.
//!
//! Rows have different units, so each has a linear scale of its own, on which the longer bar fills
//! the width.

use std::fmt::{self, Display};

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Row, Table};

const WIDTH: f64 = 820.0;
const MARGIN: f64 = 24.0;
const BARS_LEFT: f64 = 320.0;
const BARS_WIDTH: f64 = 340.0;
const BAR_HEIGHT: f64 = 11.0;
const LEGEND_HEIGHT: f64 = 40.0;
const TITLE_HEIGHT: f64 = 44.0;
const ROW_HEIGHT: f64 = 38.0;

/// The chart has its own background, so it is legible on any page, whichever scheme applies.
const STYLE: &str = "\
text { font-family: Helvetica, Arial, sans-serif; font-size: 13px; fill: #1f2328 }
.page { fill: #ffffff } .rule { fill: #d1d9e0 } .upstream { fill: #9aa4af } .ours { fill: #0969da }
.note { font-size: 11px; fill: #59636e } .strong { font-size: 14px; font-weight: bold }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .page { fill: #0d1117 } .rule { fill: #3d444d } .upstream { fill: #656c76 } .ours { fill: #4493f8 }
}";

/// It displays as SVG.
pub(crate) struct Chart<'a>(Vec<(&'a str, Vec<Pair<'a>>)>);

struct Pair<'a> {
    upstream: &'a Figure,
    ours: &'a Figure,
}

impl<'a> Chart<'a> {
    /// The chart of the rows that have a ratio, if any does.
    pub(crate) fn of(report: &'a Report) -> Option<Self> {
        let pair = |row: &'a Row| {
            let (upstream, ours) = (row.upstream.as_ref()?, row.ours.as_ref()?);
            (ours.target != Some(Target::Zero)).then_some(Pair { upstream, ours })
        };
        let section = |table: &'a Table| {
            let pairs: Vec<_> = table.rows.iter().filter_map(pair).collect();
            (!pairs.is_empty()).then_some((table.title.as_str(), pairs))
        };
        let sections: Vec<_> = report.tables.iter().filter_map(section).collect();
        (!sections.is_empty()).then_some(Self(sections))
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: usize = self.0.iter().map(|(_, pairs)| pairs.len()).sum();
        let titles = self.0.len() as f64 * TITLE_HEIGHT;
        let height = LEGEND_HEIGHT + titles + rows as f64 * ROW_HEIGHT + MARGIN / 2.0;
        writeln!(
            f,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" width=\"{WIDTH}\" \
             height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\">\n\
             <title>Upstream's agents and ours, on the same work</title>\n<style>\n{STYLE}\n</style>"
        )?;
        let mut svg = Svg(f);
        svg.rect("page", (0.0, 0.0), (WIDTH, height))?;
        svg.text("note", (MARGIN, 30.0), "Shorter is better. Each row has its own linear scale.")?;
        for (class, x, label) in [("upstream", 0.0, "Upstream"), ("ours", 100.0, "Ours")] {
            svg.rect(class, (BARS_LEFT + x, 20.0), (BAR_HEIGHT, BAR_HEIGHT))?;
            svg.text("label", (BARS_LEFT + x + 17.0, 30.0), label)?;
        }
        let mut y = LEGEND_HEIGHT;
        for (title, pairs) in &self.0 {
            svg.text("strong", (MARGIN, y + 28.0), title)?;
            svg.text_at_right("note", y + 28.0, "Upstream / ours")?;
            svg.rect("rule", (MARGIN, y + 36.0), (WIDTH - 2.0 * MARGIN, 1.0))?;
            y += TITLE_HEIGHT;
            for pair in pairs {
                svg.pair(pair, y + ROW_HEIGHT / 2.0)?;
                y += ROW_HEIGHT;
            }
        }
        writeln!(f, "</svg>")
    }
}

struct Svg<'a, 'f>(&'a mut fmt::Formatter<'f>);

impl Svg<'_, '_> {
    fn pair(&mut self, &Pair { upstream, ours }: &Pair<'_>, middle: f64) -> fmt::Result {
        self.text("label", (MARGIN, middle + 4.0), &ours.name)?;
        let longest = upstream.value.max(ours.value);
        let bars =
            [("upstream", upstream, middle - BAR_HEIGHT - 1.0), ("ours", ours, middle + 1.0)];
        for (class, figure, top) in bars {
            let length = (BARS_WIDTH * figure.value / longest).max(1.0);
            self.rect(class, (BARS_LEFT, top), (length, BAR_HEIGHT))?;
            self.text("note", (BARS_LEFT + length + 6.0, top + 9.5), &figure.show_value())?;
        }
        let ratio = ours.ratio(upstream).map(|ratio| Unit::Times.show(ratio));
        self.text_at_right("strong", middle + 5.0, &ratio.unwrap_or_default())
    }

    fn rect(&mut self, class: &str, (x, y): (f64, f64), (w, h): (f64, f64)) -> fmt::Result {
        writeln!(self.0, r#"<rect class="{class}" x="{x}" y="{y}" width="{w:.1}" height="{h}"/>"#)
    }

    fn text(&mut self, class: &str, (x, y): (f64, f64), text: &str) -> fmt::Result {
        writeln!(self.0, r#"<text class="{class}" x="{x:.1}" y="{y}">{}</text>"#, escape(text))
    }

    fn text_at_right(&mut self, class: &str, y: f64, text: &str) -> fmt::Result {
        let (x, text) = (WIDTH - MARGIN, escape(text));
        writeln!(self.0, r#"<text class="{class}" x="{x}" y="{y}" text-anchor="end">{text}</text>"#)
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Side;

    #[test]
    fn bars_are_in_proportion_and_need_both_sides() {
        let mut report = Report::default();
        let flows = |count| Figure::new("Flows <all>", Unit::Count, count);
        report.measure("OVS", Side::Ours, |sheet| sheet.record(flows(100.0)));
        assert!(Chart::of(&report).is_none());

        report.measure("OVS", Side::Upstream, |sheet| sheet.record(flows(1000.0)));
        let svg = Chart::of(&report).unwrap().to_string();
        for part in [r#"width="340.0""#, r#"width="34.0""#, ">10x<", ">Flows &lt;all><"] {
            assert!(svg.contains(part), "no {part} in {svg}");
        }
    }
}
