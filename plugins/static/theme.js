// Follows Airflow's light or dark mode and its palette. It runs before the first paint.
(() => {
  const root = document.documentElement;
  const airflow = window.parent === window ? null : window.parent.document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");

  function isDark() {
    if (airflow) return airflow.classList.contains("dark");
    const chosen = localStorage.getItem("theme");
    return chosen === "dark" || (chosen !== "light" && system.matches);
  }

  function follow() {
    root.classList.toggle("dark", isDark());
    const palette = airflow && window.parent.getComputedStyle(airflow);
    for (const name of ["bg", "bg-muted", "fg", "border", "brand-solid", "brand-contrast"]) {
      root.style.setProperty(`--airflow-${name}`, palette?.getPropertyValue(`--chakra-colors-${name}`) ?? "");
    }
    dispatchEvent(new Event("themechange"));
  }

  follow();
  system.addEventListener("change", follow);
  addEventListener("storage", follow);
  if (airflow) new MutationObserver(follow).observe(airflow, { attributeFilter: ["class"] });
})();
