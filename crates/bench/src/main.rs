//! `rmpi-bench`: benchmarks written on rmpi's public API, every result checked.

mod fabric;
mod heat_map;
mod kernels;
mod links;
mod one_sided;
mod plot;
mod table;
mod timing;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser};
use rmpi::{Comm, Error, Result};

use crate::kernels::Benchmark;
use crate::table::{Format, Table};

const EXAMPLES: &str = "\
Examples:
  rmpirun -n 2 rmpi-bench pingpong
  rmpirun -H a:8,b:8 rmpi-bench allreduce --sizes 8,4K,2M --json > verbs.json
  rmpirun -H a,b rmpi-bench fabric
  rmpirun -f hosts --ranks-per-node 1 rmpi-bench links
  rmpi-bench --runs verbs.json tcp.json --plot both.svg";

const MAX_BYTES: usize = 1 << 34;

/// Measures message passing. Run it under rmpirun.
#[derive(Parser)]
#[command(name = "rmpi-bench", version, after_help = EXAMPLES)]
struct Args {
    /// What to measure
    #[arg(required_unless_present_any = ["runs", "generate"])]
    benchmarks: Vec<Benchmark>,
    /// Message sizes in bytes, such as 8,4K,2M; for collectives, of each rank's part
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size, default_value = "8,64,512,4K,32K,256K,2M,16M")]
    sizes: Vec<usize>,
    /// How long to measure each size
    #[arg(long, default_value = "0.2", value_parser = seconds)]
    seconds: Duration,
    /// Use buffers that stay registered with the RDMA adapter; they count against `ulimit -l`
    #[arg(long)]
    registered: bool,
    /// Print a JSON object on a line for each row
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print comma-separated values
    #[arg(long)]
    csv: bool,
    /// Draw the results as an SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Draw these files of --json output too
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "plot")]
    runs: Vec<PathBuf>,
    /// Print the man page
    #[arg(long, value_name = "WHAT", value_parser = ["man"], exclusive = true)]
    generate: Option<String>,
}

fn size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let power = ["", "K", "M", "G"].iter().position(|name| {
        name.eq_ignore_ascii_case(unit.trim_end_matches('B').trim_end_matches('i'))
    });
    let bytes = digits
        .parse::<usize>()
        .ok()
        .zip(power)
        .and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
    bytes.filter(|&bytes| bytes <= MAX_BYTES).ok_or(format!(
        "give a size such as 8, 4K or 2M, up to {}G",
        MAX_BYTES >> 30
    ))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (0.0..=3600.0).contains(it))
        .map(Duration::from_secs_f64)
        .ok_or("give a number from 0 to 3600")
}

fn main() -> ExitCode {
    let is_launched = std::env::var_os("RMPI_RANK").is_some();
    let args = Args::try_parse().unwrap_or_else(|error| {
        // One rank says what is wrong. The others give it time to.
        if std::env::var("RMPI_RANK").is_ok_and(|rank| rank != "0") {
            std::thread::sleep(Duration::from_millis(if error.use_stderr() {
                500
            } else {
                0
            }));
            std::process::exit(error.exit_code());
        }
        error.exit()
    });
    if args.generate.is_some() {
        let page = clap_mangen::Man::new(Args::command()).render(&mut io::stdout());
        return page.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    match rmpi::run(|world| measure(world, &args)) {
        Ok(status) => status,
        // The launcher says why.
        Err(_) if is_launched => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("rmpi-bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn measure(world: &Comm, args: &Args) -> Result<ExitCode> {
    let format = if args.json {
        Format::Json
    } else if args.csv {
        Format::Csv
    } else {
        Format::Text
    };
    let mut runs = args
        .runs
        .iter()
        .filter(|_| world.rank() == 0)
        .map(|path| plot::read(path))
        .collect::<Result<Vec<_>>>()?;
    let plot = args.plot.as_ref().filter(|_| world.rank() == 0);
    let about_plot =
        |path: &Path, error: io::Error| Error::other(format!("--plot {}: {error}", path.display()));
    // A bad path should show before the measuring, and an older plot stays until there is a new one.
    if let Some(path) = plot {
        File::options()
            .append(true)
            .create(true)
            .open(path)
            .map_err(|error| about_plot(path, error))?;
    }
    let mut table = Table::new(format, world.rank() == 0);
    let mut survey = None;
    for &benchmark in &args.benchmarks {
        if benchmark.is_pairwise() && world.size() < 2 {
            return Err(Error::other(format!(
                "{benchmark} needs two ranks\n  Start it with `rmpirun -n 2 rmpi-bench {benchmark}`."
            )));
        }
        if benchmark == Benchmark::Links {
            survey = links::run(world, args.seconds, format)?;
            continue;
        }
        if benchmark == Benchmark::Fabric {
            fabric::run(world, args.seconds, format)?;
            continue;
        }
        table.begin(world, benchmark)?;
        let sizes = match benchmark {
            Benchmark::Barrier => &[0][..],
            Benchmark::FetchAndAdd => &[8],
            _ => &args.sizes,
        };
        for &bytes in sizes {
            table.add(match benchmark.is_one_sided() {
                true => one_sided::measure(world, benchmark, bytes, args)?,
                false => kernels::measure(world, benchmark, bytes, args)?,
            })?;
        }
    }
    if let Some(path) = plot {
        runs.extend((!table.rows.is_empty()).then(|| ("this run".into(), table.rows)));
        let panels = (!runs.is_empty() || survey.is_none()).then(|| plot::draw(&runs));
        let pictures = panels
            .into_iter()
            .chain(survey.as_ref().map(heat_map::draw));
        std::fs::write(path, plot::file(pictures)).map_err(|error| about_plot(path, error))?;
    }
    let has_found_fault = survey.is_some_and(|it| !it.findings.is_empty());
    Ok(u8::from(has_found_fault).into())
}
