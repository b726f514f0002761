//! Draws time, or for a stream bandwidth, against size: a panel for each benchmark, and a line for each run.

use std::path::Path;

use rmpi::{Error, Result};
use serde_json::Value;

use crate::table::Row;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 8] = [
    "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000", "#999999",
];
const PANEL: (f64, f64) = (420.0, 300.0);
/// Room around a panel's axes: left, right, top and bottom.
const MARGINS: [f64; 4] = [62.0, 24.0, 30.0, 44.0];
const LEGEND_ROW: f64 = 20.0;
const CAPTION_ROW: f64 = 14.0;

/// A name, and its rows.
pub type Run = (String, Vec<Row>);

pub fn read(path: &Path) -> Result<Run> {
    let failed = |place: String, error: &dyn std::fmt::Display| {
        Error::other(format!(
            "{}{place}: {error}\n  --runs takes what --json prints.",
            path.display()
        ))
    };
    let text = std::fs::read_to_string(path).map_err(|error| failed(String::new(), &error))?;
    let row = |(index, line): (usize, &str)| {
        let failed = |error: &dyn std::fmt::Display| failed(format!(":{}", index + 1), error);
        let row: Row = serde_json::from_str(line).map_err(|error| failed(&error))?;
        // The rows of `links` and of `fabric` have no benchmark, and are not drawn.
        let has =
            |field| serde_json::from_str::<Value>(line).is_ok_and(|it| it.get(field).is_some());
        match (row.benchmark.is_empty(), has("gbit_per_s")) {
            (true, false) => Err(failed(&"the row has no `benchmark`")),
            (true, true) => Ok(Row::default()),
            (false, _) => Ok(row),
        }
    };
    let lines = text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty());
    let rows: Vec<Row> = lines.map(row).collect::<Result<_>>()?;
    if rows.is_empty() {
        return Err(failed(String::new(), &"there are no rows"));
    }
    Ok((
        path.file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        rows,
    ))
}

pub fn escaped(words: &str) -> String {
    words
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace(char::is_control, " ")
}

pub fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    format!(
        "<text x='{x:.1}' y='{y:.1}' {attributes}>{}</text>\n",
        escaped(words)
    )
}

/// A part of an SVG file.
pub struct Picture {
    pub width: f64,
    pub height: f64,
    pub body: String,
}

/// An SVG file with one picture below the other.
pub fn file(pictures: impl IntoIterator<Item = Picture>) -> String {
    let (mut width, mut height, mut body) = (0.0_f64, 0.0, String::new());
    for picture in pictures {
        body += &format!(
            "<g transform='translate(0 {height})'>\n{}</g>\n",
            picture.body
        );
        width = width.max(picture.width);
        height += picture.height;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

pub fn draw(runs: &[Run]) -> Picture {
    let mut benchmarks: Vec<&str> = Vec::new();
    for row in runs
        .iter()
        .flat_map(|(_, rows)| rows)
        .filter(|row| row.measurement.median_us > 0.0)
    {
        benchmarks.extend(Some(&*row.benchmark).filter(|name| !benchmarks.contains(name)));
    }
    let columns = benchmarks.len().clamp(1, 2);
    let legend_height = LEGEND_ROW * (runs.len().div_ceil(2 * columns) as f64 + 0.5);
    let width = PANEL.0 * columns as f64;
    let caption_rows = benchmarks
        .iter()
        .map(|name| captions(name, runs).len())
        .max();
    let panel_height = PANEL.1 + CAPTION_ROW * caption_rows.unwrap_or(0) as f64;
    let height = legend_height + panel_height * benchmarks.len().div_ceil(columns) as f64;
    let mut svg = String::new();
    for (index, (name, _)) in runs.iter().enumerate() {
        let x = MARGINS[0] + (index % (2 * columns)) as f64 * (PANEL.0 - MARGINS[0]) / 2.0;
        let y = LEGEND_ROW * (index / (2 * columns) + 1) as f64;
        svg += &format!(
            "<path d='M{x} {}h20' stroke='{}' stroke-width='3'/>\n",
            y - 4.0,
            COLOURS[index % COLOURS.len()]
        );
        svg += &text(x + 26.0, y, "", name);
    }
    for (index, benchmark) in benchmarks.iter().enumerate() {
        let x = PANEL.0 * (index % columns) as f64;
        let y = legend_height + panel_height * (index / columns) as f64;
        svg += &format!(
            "<g transform='translate({x} {y})'>\n{}</g>\n",
            panel(benchmark, runs)
        );
    }
    Picture {
        width,
        height,
        body: svg,
    }
}

/// The rows of a run that have a time for `benchmark`.
fn measured<'a>(benchmark: &str, (_, rows): &'a Run) -> impl Iterator<Item = &'a Row> {
    rows.iter()
        .filter(move |row| row.benchmark == benchmark && row.measurement.median_us > 0.0)
}

/// Where the runs were measured, each with the colour of its line. Runs that are all alike share one caption.
fn captions(benchmark: &str, runs: &[Run]) -> Vec<(String, &'static str)> {
    let caption = |(run, colour): (&Run, &&'static str)| {
        Some((measured(benchmark, run).next()?.setting()?, *colour))
    };
    let captions: Vec<_> = runs
        .iter()
        .zip(COLOURS.iter().cycle())
        .filter_map(caption)
        .collect();
    match &captions[..] {
        [(first, _), rest @ ..] if rest.iter().all(|(other, _)| other == first) => {
            vec![(first.clone(), "#555")]
        }
        _ => captions,
    }
}

/// The whole powers that enclose some logarithms.
fn bounds(logarithms: impl Iterator<Item = f64> + Clone) -> (f64, f64) {
    let low = logarithms.clone().fold(f64::MAX, f64::min).floor();
    (low, logarithms.fold(low + 1.0, f64::max).ceil())
}

/// The heights and labels of a linear axis from 0 to past `most`, in round steps.
fn linear_ticks(most: f64) -> Vec<(f64, String)> {
    let most = most.clamp(1e-6, 1e9);
    let power = (most / 5.0).log10().floor();
    let mut steps = [1.0, 2.0, 5.0]
        .map(|digit| digit * 10f64.powf(power))
        .into_iter();
    let step = steps
        .find(|step| most / step < 7.0)
        .unwrap_or(10f64.powf(power + 1.0));
    let decimals = (-power).max(0.0) as usize;
    let heights = (0..=(most / step) as u32 + 1).map(|index| f64::from(index) * step);
    heights
        .map(|height| (height, format!("{height:.decimals$}")))
        .collect()
}

fn panel(benchmark: &str, runs: &[Run]) -> String {
    let is_stream = benchmark == "bandwidth";
    let point = |row: &Row| {
        let bytes = row.measurement.bytes as f64;
        let time_us = row.measurement.median_us;
        let height = if is_stream {
            8.0 * bytes / time_us / 1000.0
        } else {
            time_us.log10()
        };
        (bytes.max(1.0).log2(), height)
    };
    let lines: Vec<Vec<(f64, f64)>> = runs
        .iter()
        .map(|run| measured(benchmark, run).map(point).collect())
        .collect();
    let rate_of = |run| measured(benchmark, run).next()?.rated_gbit_per_s;
    let mut rates: Vec<f64> = runs
        .iter()
        .filter_map(rate_of)
        .filter(|_| is_stream)
        .collect();
    rates.dedup();
    let heights = lines.iter().flatten().map(|point| point.1);
    let (unit, ticks) = if is_stream {
        (
            "Gb/s",
            linear_ticks(heights.chain(rates.clone()).fold(0.0, f64::max)),
        )
    } else {
        let (low, high) = bounds(heights);
        let tick = |power: i32| (power.into(), 10f64.powi(power).to_string());
        (
            "median microseconds",
            (low as i32..=high as i32).map(tick).collect(),
        )
    };
    let (left, right) = bounds(lines.iter().flatten().map(|point| point.0));
    let (low, high) = (ticks[0].0, ticks[ticks.len() - 1].0);
    let top = MARGINS[2];
    let bottom = PANEL.1 - MARGINS[3];
    let x = |power: f64| {
        MARGINS[0] + (power - left) / (right - left) * (PANEL.0 - MARGINS[0] - MARGINS[1])
    };
    let y = |height: f64| bottom - (height - low) / (high - low) * (bottom - top);

    let (middle, centred) = (x((left + right) / 2.0), "text-anchor='middle'");
    let mut svg = text(
        middle,
        top - 10.0,
        "text-anchor='middle' font-weight='bold'",
        benchmark,
    );
    svg += &text(middle, bottom + 34.0, centred, "bytes");
    svg += &text(
        -(top + bottom) / 2.0,
        16.0,
        "text-anchor='middle' transform='rotate(-90)'",
        unit,
    );
    for (row, (caption, colour)) in (0..).zip(captions(benchmark, runs)) {
        let style = format!("{centred} font-size='11' fill='{colour}'");
        svg += &text(
            middle,
            bottom + 50.0 + CAPTION_ROW * f64::from(row),
            &style,
            &caption,
        );
    }
    for power in (left as i32..=right as i32).step_by(((right - left) / 7.0).ceil() as usize) {
        svg += &format!(
            "<path d='M{:.1} {top}V{bottom}' stroke='#ddd'/>\n",
            x(power.into())
        );
        svg += &text(
            x(power.into()),
            bottom + 16.0,
            centred,
            &format!(
                "{}{}",
                1 << (power % 10),
                ["", "K", "M", "G", "T", "P", "E"][power as usize / 10]
            ),
        );
    }
    let rule = |height: f64, style: &str| {
        format!(
            "<path d='M{} {:.1}H{}' {style}/>\n",
            x(left),
            y(height),
            x(right)
        )
    };
    for (height, label) in &ticks {
        svg += &rule(*height, "stroke='#ddd'");
        svg += &text(x(left) - 6.0, y(*height) + 4.0, "text-anchor='end'", label);
    }
    for rate in rates {
        svg += &rule(rate, "stroke='#555' stroke-dasharray='5 3'");
        svg += &text(
            x(left) + 4.0,
            y(rate) - 4.0,
            "fill='#555'",
            &format!("link: {rate} Gb/s"),
        );
    }
    // The first run is drawn last, on top.
    for (index, line) in lines.iter().enumerate().rev() {
        let colour = COLOURS[index % COLOURS.len()];
        let path: Vec<String> = line
            .iter()
            .map(|point| format!("{:.1},{:.1}", x(point.0), y(point.1)))
            .collect();
        svg += &format!(
            "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='1.5'/>\n",
            path.join(" ")
        );
        svg.extend(line.iter().map(|point| {
            format!(
                "<circle cx='{:.1}' cy='{:.1}' r='2.5' fill='{colour}'/>",
                x(point.0),
                y(point.1)
            )
        }));
    }
    svg
}
