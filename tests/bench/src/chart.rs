//! A picture of a run: for each row, a bar for each side.
//!
//! Rows have different units, so each has a linear scale of its own, on which the longest bar fills
//! the width.

use std::fmt::{self, Display};

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Row, Setup, Side, Table};

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 24.0;
const BARS_LEFT: f64 = 320.0;
const BARS_WIDTH: f64 = 300.0;
const BAR_HEIGHT: f64 = 11.0;
const LEGEND_HEIGHT: f64 = 40.0;
const TITLE_HEIGHT: f64 = 44.0;
const BAR_PITCH: f64 = BAR_HEIGHT + 2.0;
const ROW_GAP: f64 = 12.0;
const NOTE_HEIGHT: f64 = 16.0;
/// Where the column of our lead on each rival ends.
const LEADS: [(Side, f64); 2] =
    [(Side::Upstream, WIDTH - MARGIN - 90.0), (Side::Ovn, WIDTH - MARGIN)];

/// The chart has its own background, so it is legible on any page, whichever scheme applies.
const STYLE: &str = "\
text { font-family: Helvetica, Arial, sans-serif; font-size: 13px; fill: #1f2328 }
.page { fill: #ffffff } .rule { fill: #d1d9e0 } .upstream { fill: #9aa4af } .ours { fill: #0969da }
.ovn { fill: #bc4c00 } .note { font-size: 11px; fill: #59636e } .strong { font-size: 14px; font-weight: bold }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 } .ovn { fill: #db6d28 }
  .page { fill: #0d1117 } .rule { fill: #3d444d } .upstream { fill: #656c76 } .ours { fill: #4493f8 }
}";

/// It displays as SVG.
pub(crate) struct Chart<'a> {
    sections: Vec<Section<'a>>,
    ovn: Option<&'a Setup>,
}

struct Section<'a> {
    title: &'a str,
    rows: Vec<&'a Row>,
}

impl<'a> Chart<'a> {
    /// The chart of the rows that set our agent beside a rival, if any does.
    pub(crate) fn of(report: &'a Report) -> Option<Self> {
        let is_drawn = |row: &&Row| {
            let is_measure = |ours: &Figure| ours.target != Some(Target::Zero);
            row.of(Side::Ours).is_some_and(is_measure) && bars(row).count() > 1
        };
        let section = |table: &'a Table| {
            let rows: Vec<_> = table.rows.iter().filter(is_drawn).collect();
            (!rows.is_empty()).then_some(Section { title: &table.title, rows })
        };
        let sections: Vec<_> = report.tables.iter().filter_map(section).collect();
        (!sections.is_empty()).then_some(Self { sections, ovn: report.ovn.as_ref() })
    }

    fn rows(&self) -> impl Iterator<Item = &'a Row> {
        self.sections.iter().flat_map(|section| section.rows.iter().copied())
    }

    /// The lines under the last row.
    fn footnotes(&self) -> Vec<String> {
        let Some(Setup { version, settings }) = self.ovn else { return Vec::new() };
        let heading = format!("OVN is {version}, with these settings and otherwise its defaults:");
        [heading].into_iter().chain(settings.chunks(3).map(|line| line.join("; "))).collect()
    }
}

fn bars(row: &Row) -> impl Iterator<Item = (Side, &Figure)> {
    Side::ALL.into_iter().filter_map(|side| Some((side, row.of(side)?)))
}

fn row_height(row: &Row) -> f64 {
    bars(row).count() as f64 * BAR_PITCH + ROW_GAP
}

/// A side's class in the style sheet, and its name in the legend.
fn look(side: Side) -> (&'static str, &'static str) {
    match side {
        Side::Upstream => ("upstream", "Upstream"),
        Side::Ovn => ("ovn", "ML2/OVN"),
        Side::Ours => ("ours", "Ours"),
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let footnotes = self.footnotes();
        let height = LEGEND_HEIGHT
            + self.sections.len() as f64 * TITLE_HEIGHT
            + self.rows().map(row_height).sum::<f64>()
            + footnotes.len() as f64 * NOTE_HEIGHT
            + MARGIN;
        writeln!(
            f,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" width=\"{WIDTH}\" \
             height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\">\n\
             <title>Our agents and their rivals, on the same work</title>\n<style>\n{STYLE}\n</style>"
        )?;
        let mut svg = Svg(f);
        svg.rect("page", (0.0, 0.0), (WIDTH, height))?;
        svg.text("note", (MARGIN, 30.0), "Each row has its own linear scale.")?;
        let sides = Side::ALL.into_iter().filter(|&it| self.rows().any(|row| row.of(it).is_some()));
        for (place, (class, label)) in sides.map(look).enumerate() {
            let x = BARS_LEFT + 100.0 * place as f64;
            svg.rect(class, (x, 20.0), (BAR_HEIGHT, BAR_HEIGHT))?;
            svg.text("label", (x + 17.0, 30.0), label)?;
        }
        let mut y = LEGEND_HEIGHT;
        for section in &self.sections {
            svg.heading(section, y)?;
            y += TITLE_HEIGHT;
            for row in &section.rows {
                svg.row(row, y)?;
                y += row_height(row);
            }
        }
        for line in &footnotes {
            y += NOTE_HEIGHT;
            svg.text("note", (MARGIN, y + 6.0), line)?;
        }
        writeln!(f, "</svg>")
    }
}

struct Svg<'a, 'f>(&'a mut fmt::Formatter<'f>);

impl Svg<'_, '_> {
    fn heading(&mut self, Section { title, rows }: &Section<'_>, top: f64) -> fmt::Result {
        let mut figures = rows.iter().flat_map(|row| bars(row));
        let hint = match figures.any(|(_, figure)| figure.unit == Unit::PerSecond) {
            true => "Longer is better",
            false => "Shorter is better",
        };
        self.text("strong", (MARGIN, top + 28.0), title)?;
        self.text("note", (BARS_LEFT, top + 28.0), hint)?;
        for (rival, x) in LEADS {
            if rows.iter().any(|row| row.of(rival).is_some()) {
                self.text_up_to("note", (x, top + 28.0), &format!("Lead on {rival}"))?;
            }
        }
        self.rect("rule", (MARGIN, top + 36.0), (WIDTH - 2.0 * MARGIN, 1.0))
    }

    fn row(&mut self, row: &Row, top: f64) -> fmt::Result {
        let baseline = top + row_height(row) / 2.0 + 4.0;
        self.text("label", (MARGIN, baseline), &row.name)?;
        let longest = bars(row).map(|(_, figure)| figure.value).fold(0.0, f64::max);
        for (place, (side, figure)) in bars(row).enumerate() {
            let top = top + ROW_GAP / 2.0 + place as f64 * BAR_PITCH;
            let length = (BARS_WIDTH * figure.value / longest).max(1.0);
            self.rect(look(side).0, (BARS_LEFT, top), (length, BAR_HEIGHT))?;
            self.text("note", (BARS_LEFT + length + 6.0, top + 9.5), &figure.show_value())?;
        }
        for (rival, x) in LEADS {
            if let Some(lead) = row.show_lead(rival) {
                self.text_up_to("strong", (x, baseline), &lead)?;
            }
        }
        Ok(())
    }

    fn rect(&mut self, class: &str, (x, y): (f64, f64), (w, h): (f64, f64)) -> fmt::Result {
        writeln!(self.0, r#"<rect class="{class}" x="{x}" y="{y}" width="{w:.1}" height="{h}"/>"#)
    }

    fn text(&mut self, class: &str, (x, y): (f64, f64), text: &str) -> fmt::Result {
        writeln!(self.0, r#"<text class="{class}" x="{x:.1}" y="{y}">{}</text>"#, escape(text))
    }

    fn text_up_to(&mut self, class: &str, (x, y): (f64, f64), text: &str) -> fmt::Result {
        let text = escape(text);
        writeln!(self.0, r#"<text class="{class}" x="{x}" y="{y}" text-anchor="end">{text}</text>"#)
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_in_proportion_and_need_a_rival() {
        let mut report = Report::default();
        let flows = |count| Figure::new("Flows <all>", Unit::Count, count);
        report.measure("OVS", Side::Ours, |sheet| sheet.record(flows(100.0)));
        assert!(Chart::of(&report).is_none());

        report.measure("OVS", Side::Upstream, |sheet| sheet.record(flows(1000.0)));
        report.measure("OVS", Side::Ovn, |sheet| {
            sheet.describe_ovn(Setup { version: "23".into(), settings: vec!["a=b".into()] });
            sheet.record(flows(500.0));
        });
        let svg = Chart::of(&report).unwrap().to_string();
        let bars = [r#"width="300.0""#, r#"width="150.0""#, r#"width="30.0""#];
        for part in bars.iter().chain(&[">10x<", ">5x<", ">Flows &lt;all><", "OVN is 23", ">a=b<"])
        {
            assert!(svg.contains(part), "no {part} in {svg}");
        }
    }
}
