//! Draws time against size on logarithmic axes: a panel for each benchmark, and a line for each run.

use std::path::Path;

use rmpi::{Error, Result};

use crate::table::Row;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 8] = [
    "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000", "#999999",
];
const PANEL: (f64, f64) = (420.0, 300.0);
/// Room around a panel's axes: left, right, top and bottom.
const MARGINS: [f64; 4] = [62.0, 24.0, 30.0, 44.0];
const LEGEND_ROW: f64 = 20.0;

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
        serde_json::from_str(line).map_err(|error| failed(format!(":{}", index + 1), &error))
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

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let words = words
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace(char::is_control, " ");
    format!("<text x='{x:.1}' y='{y:.1}' {attributes}>{words}</text>\n")
}

pub fn draw(runs: &[Run]) -> String {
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
    let height = legend_height + PANEL.1 * benchmarks.len().div_ceil(columns) as f64;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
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
        let y = legend_height + PANEL.1 * (index / columns) as f64;
        svg += &format!(
            "<g transform='translate({x} {y})'>\n{}</g>\n",
            panel(benchmark, runs)
        );
    }
    svg + "</svg>\n"
}

fn panel(benchmark: &str, runs: &[Run]) -> String {
    let points = |rows: &[Row]| -> Vec<(f64, f64)> {
        let measured = rows
            .iter()
            .filter(|row| row.benchmark == benchmark)
            .map(|row| &row.measurement)
            .filter(|it| it.median_us > 0.0);
        measured
            .map(|it| ((it.bytes.max(1) as f64).log2(), it.median_us.log10()))
            .collect()
    };
    let lines: Vec<Vec<(f64, f64)>> = runs.iter().map(|(_, rows)| points(rows)).collect();
    let bounds = |axis: fn(&(f64, f64)) -> f64| {
        let low = lines
            .iter()
            .flatten()
            .map(axis)
            .fold(f64::MAX, f64::min)
            .floor();
        (
            low,
            lines
                .iter()
                .flatten()
                .map(axis)
                .fold(low + 1.0, f64::max)
                .ceil(),
        )
    };
    let (left, right) = bounds(|point| point.0);
    let (low, high) = bounds(|point| point.1);
    let top = MARGINS[2];
    let bottom = PANEL.1 - MARGINS[3];
    let x = |power: f64| {
        MARGINS[0] + (power - left) / (right - left) * (PANEL.0 - MARGINS[0] - MARGINS[1])
    };
    let y = |power: f64| bottom - (power - low) / (high - low) * (bottom - top);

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
        "median microseconds",
    );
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
    for power in low as i32..=high as i32 {
        svg += &format!(
            "<path d='M{} {:.1}H{}' stroke='#ddd'/>\n",
            x(left),
            y(power.into()),
            x(right)
        );
        svg += &text(
            x(left) - 6.0,
            y(power.into()) + 4.0,
            "text-anchor='end'",
            &10f64.powi(power).to_string(),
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
