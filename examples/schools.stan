// Rubin's eight schools, with a half-Cauchy prior on the spread of the effects.
data {
  int<lower=1> J;
  vector[J] y;
  vector<lower=0>[J] sigma;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector<offset=mu, multiplier=tau>[J] theta;
}
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5) T[0, ];
  theta ~ normal(mu, tau);
  y ~ normal(theta, sigma);
}
