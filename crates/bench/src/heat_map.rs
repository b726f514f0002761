//! Draws a survey: a row for each node, with a cell for each link that it sends on and for each that it receives on.

use rmpi_survey::{Link, Survey};

use crate::plot::{Picture, escaped, text};

const CELL: (f64, f64) = (38.0, 18.0);
const GAP: f64 = 14.0;
const LETTER_WIDTH: f64 = 7.5;
const TOP: f64 = 68.0;
/// A larger cluster goes on in the next column.
const ROWS: usize = 50;
const FAULTY: &str = "#b2182b";
/// From the fastest link's colour to that of one with no speed. Colour-blind readers can tell them apart.
const SCALE: [[f64; 3]; 3] = [
    [146.0, 197.0, 222.0],
    [247.0, 247.0, 247.0],
    [230.0, 97.0, 1.0],
];

pub fn draw(survey: &Survey) -> Picture {
    let links_of = |node: &str| {
        let those = |end: fn(&Link) -> &str| {
            survey
                .links
                .iter()
                .filter(|it| end(it) == node)
                .collect::<Vec<_>>()
        };
        [those(|link| &link.from), those(|link| &link.to)]
    };
    let rows: Vec<_> = survey
        .nodes
        .iter()
        .map(|node| (node, links_of(node)))
        .collect();
    let cells = rows
        .iter()
        .map(|(_, [sent, _])| sent.len())
        .fold(3, usize::max);
    let letters = survey
        .nodes
        .iter()
        .map(|node| node.chars().count())
        .fold(0, usize::max);
    let label_width = GAP + LETTER_WIDTH * letters as f64 + 6.0;
    let half_width = CELL.0 * cells as f64 + GAP;
    let column_width = label_width + 2.0 * half_width;
    let fastest = survey
        .links
        .iter()
        .filter_map(|it| it.gbit_per_s)
        .fold(0.0, f64::max);

    let mut body = text(GAP, 20.0, "font-weight='bold'", "Gb/s on each node's links");
    body += &text(
        GAP,
        38.0,
        "fill='#555'",
        "Blue is fastest, orange is slow, black is dead. Faulty nodes are in red.",
    );
    for (index, (node, halves)) in rows.iter().enumerate() {
        let x = column_width * (index / ROWS) as f64 + label_width;
        let y = TOP + CELL.1 * (index % ROWS) as f64;
        let is_faulty = survey
            .findings
            .iter()
            .any(|it| it.node == **node && it.peer.is_none());
        let style = match is_faulty {
            true => format!("text-anchor='end' font-weight='bold' fill='{FAULTY}'"),
            false => "text-anchor='end'".into(),
        };
        body += &text(x - 6.0, y + 13.0, &style, node);
        for ((links, title), x) in halves
            .iter()
            .zip(["sends", "receives"])
            .zip([x, x + half_width])
        {
            if index % ROWS == 0 {
                body += &text(x, y - 6.0, "", title);
            }
            for (place, link) in links.iter().enumerate() {
                body += &cell(x + CELL.0 * place as f64, y, link, fastest);
            }
        }
    }
    Picture {
        width: (column_width * rows.len().div_ceil(ROWS) as f64).max(480.0),
        height: TOP + CELL.1 * rows.len().min(ROWS) as f64 + GAP,
        body,
    }
}

/// A browser shows the link's ends when the pointer is on it.
fn cell(x: f64, y: f64, link: &Link, fastest: f64) -> String {
    let (fill, ink, label) = match link.gbit_per_s {
        Some(speed @ 10.0..) => (colour(speed / fastest), "black", format!("{speed:.0}")),
        Some(speed) => (colour(speed / fastest), "black", format!("{speed:.2}")),
        None => ("black".into(), "white", "dead".into()),
    };
    let style = format!("text-anchor='middle' font-size='11' fill='{ink}'");
    format!(
        "<g><title>{}</title><rect x='{x}' y='{y}' width='{}' height='{}' fill='{fill}' stroke='white'/>{}</g>\n",
        escaped(&format!("{} to {}", link.from, link.to)),
        CELL.0,
        CELL.1,
        text(x + CELL.0 / 2.0, y + 13.0, &style, &label)
    )
}

/// `share` is of the highest speed.
fn colour(share: f64) -> String {
    let place = 2.0 * (1.0 - share);
    let lower = usize::from(place > 1.0);
    let [red, green, blue] = [0, 1, 2].map(|channel| {
        let (from, to) = (SCALE[lower][channel], SCALE[lower + 1][channel]);
        (from + (to - from) * (place - lower as f64)) as u8
    });
    format!("#{red:02x}{green:02x}{blue:02x}")
}
