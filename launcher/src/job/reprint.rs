//! Rust prints the error that `main` returns, after the rank has sent it to the launcher. This finds that second copy.

use crate::protocol::Stream;

/// A rank's error, which the launcher will name as the job's cause.
pub struct Reprint {
    rank: usize,
    message: String,
    has_begun: bool,
}

impl Reprint {
    pub fn new(rank: usize, message: String) -> Self {
        Self {
            rank,
            message,
            has_begun: false,
        }
    }

    /// Whether `line`, the next of `stream`, only says the error again. One that adds to it, as a backtrace does, stays.
    pub fn repeats(&mut self, stream: Stream, line: &[u8]) -> bool {
        if stream.rank != self.rank || !stream.is_stderr {
            return false;
        }
        let line = String::from_utf8_lossy(line);
        let text = match line.strip_prefix("Error: ") {
            Some(text) => text.trim().trim_matches('"'),
            // The `anyhow` and `eyre` crates go on with a numbered list of causes.
            None if self.has_begun => match line.trim().split_once(": ") {
                Some((number, cause)) if number.parse::<u32>().is_ok() => cause,
                _ => line.trim().trim_start_matches("Caused by:"),
            },
            None => return false,
        };
        self.has_begun = self.message.contains(text);
        self.has_begun
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_launcher_says_itself_is_left_out() {
        let mut reprint = Reprint::new(1, " returned an error: no lunch: no cheese: mice".into());
        let [out, err] = Stream::both(1);
        assert!(!reprint.repeats(out, b"Error: no lunch\n"));
        assert!(!reprint.repeats(Stream::both(0)[1], b"Error: no lunch\n"));
        let text = "mice\nError: no lunch\n\nCaused by:\n    0: no cheese\n    1: mice\n\nStack backtrace:\n   0: mice\n";
        let lines = text.split_inclusive('\n');
        let kept: String = lines
            .filter(|line| !reprint.repeats(err, line.as_bytes()))
            .collect();
        assert_eq!(kept, "mice\nStack backtrace:\n   0: mice\n");
    }
}
