# Writes workspace.RData for test_r_files.py: Rscript write_workspace.R
i <- 1:24
study <- data.frame(a = i %% 2, y = sin(i), site = factor(c("Genève", "Bern", NA)[i %% 3 + 1]))
study$visit <- as.Date("2020-01-01") + i^2
study$basis <- cbind(cos(i), cos(2 * i))
study$region <- structure(i %/% 9, labels = c(north = 0, south = 1, west = 2), class = c("haven_labelled", "double"))
class(study) <- c("tbl_df", "tbl", "data.frame")
square <- function(x) x^2
save(square, study, i, file = "workspace.RData")
