//! The figures of a run: shown and saved as they come, and set side by side at the end.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::figure::{Figure, Target, Unit};

const COLUMNS: usize = 9;

/// Prints a line on standard error, after the time since the first such line.
pub(crate) fn progress(message: impl Display) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let seconds = START.elapsed().as_secs();
    eprintln!("[{:2}:{:02}] {message}", seconds / 60, seconds % 60);
}

/// Whose agent is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Side {
    /// Neutron's own agents.
    Upstream,
    /// ML2/OVN, whose agent is `ovn-controller`.
    Ovn,
    /// The agents of this repository.
    Ours,
}

impl Side {
    /// In the order of a table's columns.
    pub(crate) const ALL: [Self; 3] = [Self::Upstream, Self::Ovn, Self::Ours];
}

impl Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Upstream => "upstream",
            Self::Ovn => "OVN",
            Self::Ours => "ours",
        })
    }
}

/// Everything that a run has measured. It displays as Markdown tables.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) tables: Vec<Table>,
    /// Which OVN was measured, if any was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ovn: Option<Setup>,
    /// The measurements that ended early.
    failures: Vec<String>,
    #[serde(skip)]
    file: Option<PathBuf>,
}

/// A rival's version, and those of its settings that are not the defaults.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) version: String,
    pub(crate) settings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Table {
    pub(crate) title: String,
    pub(crate) rows: Vec<Row>,
}

/// The figures that have one name.
#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) name: String,
    upstream: Option<Figure>,
    ovn: Option<Figure>,
    ours: Option<Figure>,
}

/// Where one side's figures for one table go.
pub(crate) struct Sheet<'a> {
    report: &'a mut Report,
    title: &'a str,
    side: Side,
}

impl Sheet<'_> {
    pub(crate) fn side(&self) -> Side {
        self.side
    }

    /// Shows and saves a figure at once, so that a later failure does not lose it.
    pub(crate) fn record(&mut self, figure: Figure) {
        progress(format_args!("    {figure}"));
        self.report.insert(self.title, self.side, figure);
        self.report.save();
    }

    pub(crate) fn describe_ovn(&mut self, setup: Setup) {
        self.report.ovn = Some(setup);
    }
}

impl Report {
    /// Writes the report to `file`, now and whenever it changes.
    pub(crate) fn save_to(&mut self, file: &Path) -> io::Result<()> {
        self.file = Some(file.to_owned());
        self.try_save()
    }

    /// Adds the figures of a saved report, over any of the same name.
    pub(crate) fn load(&mut self, file: &Path) -> io::Result<()> {
        self.merge(serde_json::from_slice(&fs::read(file)?)?);
        Ok(())
    }

    /// Adds the figures of another report, over any of the same name.
    pub(crate) fn merge(&mut self, saved: Self) {
        self.failures.extend(saved.failures);
        self.ovn = saved.ovn.or(self.ovn.take());
        for Table { title, rows } in saved.tables {
            for Row { upstream, ovn, ours, .. } in rows {
                for (side, figure) in Side::ALL.into_iter().zip([upstream, ovn, ours]) {
                    figure.into_iter().for_each(|figure| self.insert(&title, side, figure));
                }
            }
        }
        self.save();
    }

    /// Runs `work`, which records into the table `title`. The lab fails by panicking: that is
    /// noted, and the run goes on.
    pub(crate) fn measure(&mut self, title: &str, side: Side, work: impl FnOnce(&mut Sheet<'_>)) {
        let heading = format!("{title}: {side}");
        progress(&heading);
        let mut sheet = Sheet { report: self, title, side };
        if catch_unwind(AssertUnwindSafe(|| work(&mut sheet))).is_err() {
            self.failures.push(heading);
            self.save();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.failures.is_empty()
    }

    /// Why the run fails: measurements that ended early, guarantees that our agents broke, and
    /// with `is_strict` any other target that they missed.
    pub(crate) fn faults(&self, is_strict: bool) -> Vec<String> {
        let unfinished = self.failures.iter().map(|heading| format!("{heading} did not finish"));
        let missed = self.tables.iter().flat_map(|table| &table.rows).filter_map(|row| {
            let ours = row.ours.as_ref()?;
            let matters = is_strict || ours.target == Some(Target::Zero);
            (matters && !row.is_met()?).then(|| format!("missed: {ours}"))
        });
        unfinished.chain(missed).collect()
    }

    fn insert(&mut self, title: &str, side: Side, figure: Figure) {
        let new = Table { title: title.to_owned(), rows: Vec::new() };
        let table = find_or_push(&mut self.tables, |table| table.title == title, new);
        let new = Row { name: figure.name.clone(), upstream: None, ovn: None, ours: None };
        let row = find_or_push(&mut table.rows, |row| row.name == figure.name, new);
        match side {
            Side::Upstream => row.upstream = Some(figure),
            Side::Ovn => row.ovn = Some(figure),
            Side::Ours => row.ours = Some(figure),
        }
    }

    fn save(&self) {
        if let Err(error) = self.try_save() {
            progress(format_args!("cannot save the figures: {error}"));
        }
    }

    fn try_save(&self) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        fs::write(file, serde_json::to_string_pretty(self)? + "\n")
    }
}

fn find_or_push<T>(items: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: T) -> &mut T {
    let index = items.iter().position(is_it).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    });
    &mut items[index]
}

impl Row {
    const HEADINGS: [&str; COLUMNS] = [
        "",
        "Upstream",
        "OVN",
        "Ours",
        "Floor",
        "Lead on upstream",
        "Lead on OVN",
        "Target",
        "Met",
    ];

    pub(crate) fn of(&self, side: Side) -> Option<&Figure> {
        match side {
            Side::Upstream => self.upstream.as_ref(),
            Side::Ovn => self.ovn.as_ref(),
            Side::Ours => self.ours.as_ref(),
        }
    }

    /// How many times better our figure is than `rival`'s.
    pub(crate) fn show_lead(&self, rival: Side) -> Option<String> {
        Some(Unit::Times.show(self.ours.as_ref()?.ratio(self.of(rival)?)?))
    }

    fn is_met(&self) -> Option<bool> {
        self.ours.as_ref()?.is_met(self.upstream.as_ref(), self.ovn.as_ref())
    }

    fn cells(&self) -> [String; COLUMNS] {
        let [upstream, ovn, ours] = Side::ALL.map(|side| self.of(side));
        [
            Some(self.name.clone()),
            upstream.map(Figure::show_value),
            ovn.map(Figure::show_value),
            ours.map(Figure::show_value),
            ours.and_then(Figure::show_floor),
            self.show_lead(Side::Upstream),
            self.show_lead(Side::Ovn),
            ours.and_then(Figure::show_target),
            self.is_met().map(|is_met| if is_met { "yes" } else { "NO" }.to_owned()),
        ]
        .map(Option::unwrap_or_default)
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut headings = Row::HEADINGS.map(str::to_owned);
        headings[0].clone_from(&self.title);
        let rows: Vec<_> = self.rows.iter().map(Row::cells).collect();
        // Each column that has anything in it, with its width.
        let columns: Vec<_> = (0..headings.len())
            .filter_map(|column| {
                let width = rows.iter().map(|row| row[column].len()).max().filter(|&w| w > 0)?;
                Some((column, width.max(headings[column].len())))
            })
            .collect();
        let mut rule = <[String; COLUMNS]>::default();
        for &(column, width) in &columns {
            rule[column] = "-".repeat(width);
        }
        for cells in [&headings, &rule].into_iter().chain(&rows) {
            for &(column, width) in &columns {
                write!(f, "| {:width$} ", cells[column])?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables.iter().try_for_each(|table| write!(f, "\n{table}"))?;
        let Some(Setup { version, settings }) = &self.ovn else { return Ok(()) };
        writeln!(f, "\nOVN is {version}, with these settings and otherwise its defaults:\n")?;
        settings.iter().try_for_each(|setting| writeln!(f, "- {setting}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_share_a_row_and_empty_columns_are_left_out() {
        let mut report = Report::default();
        for (side, value) in [(Side::Upstream, 300.0), (Side::Ours, 20.0)] {
            let memory = Figure::new("Memory", Unit::Mebibytes, value).target(Target::Ratio(20.0));
            report.measure("OVS", side, |sheet| sheet.record(memory));
        }
        let table = "
| OVS    | Upstream | Ours   | Lead on upstream | Target | Met |
| ------ | -------- | ------ | ---------------- | ------ | --- |
| Memory | 300 MiB  | 20 MiB | 15x              | 20x    | NO  |
";
        assert_eq!(report.to_string(), table);
        assert!(report.faults(false).is_empty());
        assert_eq!(report.faults(true), ["missed: Memory: 20 MiB"]);
    }

    #[test]
    fn sides_that_ran_apart_merge_with_the_setup_of_ovn() {
        let mut merged = Report::default();
        for (side, value) in [(Side::Ovn, 30.0), (Side::Ours, 20.0)] {
            let mut run = Report::default();
            run.measure("OVS", side, |sheet| {
                sheet.record(Figure::new("Memory", Unit::Mebibytes, value).lead_on_ovn(2.0));
                if side == Side::Ovn {
                    sheet.describe_ovn(Setup { version: "1".into(), settings: vec!["a=b".into()] });
                }
            });
            merged.merge(serde_json::from_value(serde_json::json!(run)).unwrap());
        }
        let shown = "
| OVS    | OVN    | Ours   | Lead on OVN | Target | Met |
| ------ | ------ | ------ | ----------- | ------ | --- |
| Memory | 30 MiB | 20 MiB | 1.5x        | 2x OVN | NO  |

OVN is 1, with these settings and otherwise its defaults:

- a=b
";
        assert_eq!(merged.to_string(), shown);
    }

    #[test]
    fn a_failure_keeps_earlier_figures_and_only_our_violations_are_faults() {
        let mut report = Report::default();
        report.measure("OVS", Side::Upstream, |sheet| {
            sheet.record(Figure::violations("Lost", 87));
            panic!("the lab broke");
        });
        report.measure("OVS", Side::Ours, |sheet| {
            sheet.record(Figure::violations("Lost", 0));
            sheet.record(Figure::violations("Leaked", 2));
        });
        assert!(report.to_string().contains("| 87 "));
        assert_eq!(report.faults(false), ["OVS: upstream did not finish", "missed: Leaked: 2"]);
    }
}
