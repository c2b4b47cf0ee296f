//! The server beside its peers, which take turns on one core while the load runs on another.
//! Prints Markdown tables. Each word after `--` keeps only the cases whose table or name has it.
//! `--alone` leaves the peers out, and `--quick` runs each case once. Progress goes to standard error.

mod bare;
mod cases;
mod chores;
mod contenders;
mod crowds;
mod dialects;
mod flow;
mod links;
#[path = "../../tests/support/server.rs"]
mod server;
#[path = "../../tests/support/mod.rs"]
mod support;

use cases::{Case, Unit};
use contenders::Contender;

const RUNS: usize = 3;

fn rounded(figure: f64) -> String {
    format!("{figure:.*}", (2 - figure.max(0.001).log10().floor() as i32).clamp(0, 3) as usize)
}

/// A median, and half the distance between the least and the greatest if there are several.
fn cell(sorted: &[f64], unit: Unit) -> String {
    let median = sorted[sorted.len() / 2];
    let (scale, name) = match unit {
        Unit::PerCpuSecond | Unit::PerSecond if median >= 1e6 => (1e6, "M"),
        Unit::PerCpuSecond | Unit::PerSecond => (1e3, "k"),
        Unit::Microseconds if median >= 1e3 => (1e3, "ms"),
        Unit::Microseconds => (1.0, "µs"),
        Unit::Bytes => (1024.0, "KiB"),
        Unit::Megabytes => (1.0, "MiB"),
        Unit::MillisecondsOfCpu => (1.0, "ms/s"),
    };
    let by_the_clock = if unit == Unit::PerSecond { "/s" } else { "" };
    let spread = match sorted {
        [least, .., greatest] => format!(" ±{:.0}%", 50.0 * (greatest - least) / median),
        _ => String::new(),
    };
    format!("{} {name}{by_the_clock}{spread}", rounded(median / scale))
}

fn row(case: &Case, columns: &[Contender], runs: usize) -> String {
    let mut figures = vec![Vec::new(); case.contenders.len()];
    for _ in 0..runs {
        for (contender, figures) in case.contenders.iter().zip(&mut figures) {
            figures.push((case.measure)(&contender.start(case.setting)));
        }
    }
    figures.iter_mut().for_each(|figures| figures.sort_by(f64::total_cmp));
    let more_is_better = matches!(case.unit, Unit::PerCpuSecond | Unit::PerSecond);
    let lead = |other: &Vec<f64>| (figures[0][runs / 2] / other[runs / 2]).powi(if more_is_better { 1 } else { -1 });
    let least = figures[1..].iter().map(lead).min_by(f64::total_cmp).map_or(String::new(), |lead| rounded(lead) + "×");
    let of = |column| {
        case.contenders.iter().position(|it| it == column).map_or(String::new(), |at| cell(&figures[at], case.unit))
    };
    format!("| {} | {} | {least} |", case.name, columns.iter().map(of).collect::<Vec<_>>().join(" | "))
}

fn main() {
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with('-'));
    server::allow_many_files();
    if words.first().is_some_and(|word| word == "bare") {
        bare::serve(&words[1]);
    }
    contenders::pin(std::process::id(), "1");
    let has_flag = |name| flags.iter().any(|flag| flag == name);
    let (mut tables, runs) = (cases::tables(), if has_flag("--quick") { 1 } else { RUNS });
    for (title, cases) in &mut tables {
        cases.retain(|case| words.iter().all(|word| title == word || case.name.contains(word)));
        if has_flag("--alone") {
            cases.iter_mut().for_each(|case| case.contenders = &case.contenders[..1]);
        }
    }
    let (total, mut finished) = (tables.iter().map(|(_, cases)| cases.len()).sum::<usize>(), 0);
    for (title, cases) in tables {
        let mut columns = Vec::new();
        for &contender in cases.iter().flat_map(|case| case.contenders) {
            columns.extend((!columns.contains(&contender)).then_some(contender));
        }
        if !cases.is_empty() {
            let names: Vec<_> = columns.iter().map(|column| column.name()).collect();
            println!(
                "\n<!-- {title} -->\n| Work | {} | Lead |\n|---|---|{}",
                names.join(" | "),
                "---|".repeat(names.len())
            );
            for case in &cases {
                println!("{}", row(case, &columns, runs));
                finished += 1;
                eprintln!("{finished} of {total} cases finished");
            }
        }
    }
}
